"""The file suffixes of images and of label files."""

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".avif"),
)
LABEL_SUFFIXES = (".csv", ".tsv", ".txt")
