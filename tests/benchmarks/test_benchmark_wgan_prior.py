import pytest
import wgan_prior
from harness import results


def test_wgan_prior_end_to_end(image_directory, tmp_path, capsys):
    options = "--steps 2 --width 2 --arms max_entropy chi".split()
    wgan_prior.main(["--data", str(image_directory), "--out", str(tmp_path), *options])
    assert "max_entropy - chi" in capsys.readouterr().out
    assert len(results.load_results(tmp_path / "results.json")["runs"]) == 2
    assert (tmp_path / "wgan.png").exists()


def test_prior_must_be_a_named_distribution(capsys):
    with pytest.raises(SystemExit):
        wgan_prior.main(["--arms", "half_clean"])
    assert "a prior must be one of" in capsys.readouterr().err
