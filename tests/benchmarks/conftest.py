import PIL.Image
import pytest
import skimage
import torch
from harness import results


@pytest.fixture(autouse=True)
def _isolate_benchmark(monkeypatch):
    """Skip the one-second CPU detection, and restore the thread count that the scripts set."""
    monkeypatch.setattr(results.cpuinfo, "get_cpu_info", dict)
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture
def no_plots(monkeypatch):
    for name in ("plot_denoising_curves", "plot_image_grid", "plot_trade_off"):
        monkeypatch.setattr(f"harness.training.plots.{name}", lambda *_: None)


@pytest.fixture
def image_directory(tmp_path):
    """Two class directories with mixed sizes, modes and formats, plus non-image files."""
    cat = PIL.Image.fromarray(skimage.data.chelsea())
    for index in range(10):
        directory = tmp_path / "photos" / ("cats", "not cats")[index % 2]
        directory.mkdir(parents=True, exist_ok=True)
        crop = cat.crop((30 * index, 100, 30 * index + 13 + 3 * index, 131))
        mode, suffix = [("RGB", "JPG"), ("L", "png"), ("P", "gif"), ("RGBA", "webp")][index % 4]
        crop.convert(mode).save(directory / f"{index}.{suffix}")
        for ignored_name in ("._0.jpg", "notes.txt"):
            (directory / ignored_name).write_text("not an image")
    return tmp_path / "photos"
