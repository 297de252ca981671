import pytest
from lorasafe import installs


def make_install(root):
    (root / "comfy").mkdir(parents=True)
    (root / "main.py").touch()
    (root / "comfy/model_patcher.py").touch()
    return root


def test_search_order(tmp_path, monkeypatch):
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    monkeypatch.setattr(installs.Path, "home", lambda: tmp_path)
    monkeypatch.setattr(installs.sys, "prefix", str(tmp_path / "elsewhere/venv"))
    monkeypatch.setattr(installs, "__file__", str(tmp_path / "outer/custom_nodes/pack/python/lorasafe/installs.py"))
    with pytest.raises(FileNotFoundError, match="Set COMFYUI_PATH"):
        installs.find("current")
    for name in ("outer", "comfy/ComfyUI"):
        assert make_install(tmp_path / name) == installs.find()
    for name, python in (("manual", "manual/venv"), ("portable/ComfyUI", "portable/python_embeded")):
        monkeypatch.setattr(installs.sys, "prefix", str(tmp_path / python))
        assert make_install(tmp_path / name) == installs.find()
    monkeypatch.setenv("COMFYUI_PATH", str(make_install(tmp_path / "named")))
    assert installs.find() == tmp_path / "named"


def test_a_wrong_comfyui_path_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFYUI_PATH", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=r"COMFYUI_PATH .* holds no ComfyUI"):
        installs.find()


def test_a_wheel_with_another_hash_is_not_unpacked(tmp_path):
    wheel = tmp_path / "other.whl"
    wheel.write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"other\.whl has sha256"):
        installs.unpack(wheel, tmp_path)
    assert list(tmp_path.iterdir()) == [wheel]
