"""Writers of the formats that keep many images in one file. Each takes uint8 [N, H, W, 3] and returns what to open."""

import gzip
import io
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def write_npz(path, images, labels):
    np.savez(path := path.with_suffix(".npz"), images=images, labels=labels)
    return path


def write_idx(folder, images, labels, prefix="t10k"):
    folder.mkdir(exist_ok=True)
    for name, values in (("images-idx3", images[..., 0]), ("labels-idx1", labels)):
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        packed = gzip.compress(header + values.astype(np.uint8).tobytes(), compresslevel=1)
        (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(packed)
    return folder


def write_cifar(folder, images, labels, names=()):
    folder.mkdir(exist_ok=True, parents=True)
    batch = {b"data": images.transpose(0, 3, 1, 2).reshape(len(images), -1), b"labels": labels.tolist()}
    (folder / "test_batch").write_bytes(pickle.dumps(batch, protocol=4))
    if names:
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list(names)}, protocol=2))
    return folder


def write_cifar_binary(folder, images, labels):
    folder.mkdir(exist_ok=True)
    rows = np.c_[labels.astype(np.uint8), images.transpose(0, 3, 1, 2).reshape(len(images), -1)]
    rows.tofile(folder / "test_batch.bin")
    return folder


def write_cifar_c(folder, images, labels):
    """Severity s is the images rolled by s - 1 places, under the same labels."""
    folder.mkdir(exist_ok=True)
    np.save(folder / "fog.npy", np.concatenate([np.roll(images, shift, axis=0) for shift in range(5)]))
    np.save(folder / "labels.npy", np.tile(labels, 5))
    return folder


def write_parquet(path, images, labels, names=()):
    def encoded(image):
        Image.fromarray(image).save(buffer := io.BytesIO(), "png", compress_level=0)
        return {"bytes": buffer.getvalue(), "path": None}

    features = {"info": {"features": {"label": {"names": list(names), "_type": "ClassLabel"}}}}
    table = pa.table(
        {"img": list(map(encoded, images)), "label": labels}, metadata={"huggingface": json.dumps(features)}
    )
    pq.write_table(table, path := path.with_suffix(".parquet"))
    return path


WRITERS = {
    "npz": write_npz,
    "idx": write_idx,
    "cifar": write_cifar,
    "cifar-binary": write_cifar_binary,
    "cifar-c": write_cifar_c,
    "parquet": write_parquet,
}
