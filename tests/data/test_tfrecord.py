import numpy as np
import tensorflow as tf

from densenet_slim.data.records import tfrecord


def test_framed_records_equal_the_file_that_tensorflow_writes(tmp_path):
    generator = np.random.default_rng(0)
    records = [generator.bytes(length) for length in (0, 1, *generator.integers(0, 70_000, 30))]
    with tf.io.TFRecordWriter(str(tmp_path / "expected")) as writer:
        for record in records:
            writer.write(record)
    assert b"".join(map(tfrecord.frame_record, records)) == (tmp_path / "expected").read_bytes()


def test_examples_serialize_and_parse_as_tensorflow_does():
    generator = np.random.default_rng(0)
    for _ in range(50):
        expected, actual = tf.train.Example(), tfrecord.Example()
        for key in generator.choice(["a", "ab", "b/c", "é", "image/encoded", ""], 4, replace=False):
            count = generator.integers(0, 4)
            kind, values = [
                ("bytes_list", [generator.bytes(200) for _ in range(count)]),
                ("float_list", generator.normal(size=count).tolist()),
                ("int64_list", generator.integers(-(2**63), 2**63, count).tolist()),
            ][generator.integers(3)]
            for example in (expected, actual):
                getattr(example.features.feature[str(key)], kind).value.extend(values)
        serialized = expected.SerializeToString(deterministic=True)
        assert actual.SerializeToString(deterministic=True) == serialized
        assert tfrecord.Example.FromString(serialized) == actual
