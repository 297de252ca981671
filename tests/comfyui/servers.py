"""The base directory of a server that runs all of our workflows, with no published weights."""

import shutil
from pathlib import Path

from lorasafe import entry_folder
from lorasafe.lab import scratch_server

STAND_INS = Path(__file__).with_name("family_stand_ins.py")
PLACEHOLDERS = {
    "clip_name": "text_encoders",
    "clip_name1": "text_encoders",
    "clip_name2": "text_encoders",
    "text_encoder": "text_encoders",
    "vae_name": "vae",
}


def prepare(base):
    """Fills `base` with our pack, and with the stand-ins for every text encoder and VAE that our workflows name."""
    scratch_server.prepare(base)
    shutil.copyfile(STAND_INS, base / "custom_nodes/lorasafe_stand_ins.py")
    for path in (entry_folder.SOURCES / "workflows/api").glob("*.json"):
        for node in scratch_server.workflow(path.stem).values():
            for name in PLACEHOLDERS.keys() & node["inputs"].keys():
                (base / "models" / PLACEHOLDERS[name] / node["inputs"][name]).touch()
