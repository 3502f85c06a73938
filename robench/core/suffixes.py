"""The endings of the files that make a data set."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
