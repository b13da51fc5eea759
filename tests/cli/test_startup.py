import pytest
import tensorflow as tf

from ss_keras.cli import startup


@pytest.mark.parametrize(("capability", "is_told"), [((9, 0), 0), ((10, 0), 1), ((12, 0), 1)])
def test_a_gpu_that_tensorflow_has_no_kernels_for_is_named(
    capability, is_told, monkeypatch, caplog
):
    gpu = tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
    details = {"compute_capability": capability}
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda _: [gpu])
    monkeypatch.setattr(tf.config.experimental, "get_device_details", lambda _: details)
    startup.warn_of_newer_gpus()
    assert caplog.text.count(f"compute capability is {capability[0]}.0") == is_told
