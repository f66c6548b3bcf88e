import importlib
import logging
import os
import shutil
import sys
import types
from pathlib import Path

import pytest

TOOLKITS = ("mindcv", "mindone", "mindformers")


@pytest.fixture
def toolkit_class(monkeypatch, tmp_path):
    """Imports a class's own file under its real name. A whole toolkit would take seconds.

    `edit` maps a file's name to a function of its text, which a copy of the toolkit gets.
    """
    folder = os.environ.get("MS_OPTIM_TOOLKITS")
    if not folder:
        pytest.skip("MS_OPTIM_TOOLKITS names no folder")
    monkeypatch.setattr(sys, "path", [*sys.path, folder])

    def stub(name, **members):
        sys.modules[name] = module = types.ModuleType(name)
        vars(module).update(members)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] in TOOLKITS]:
            del sys.modules[name]

    def found(name, edit=None):
        forget()
        *packages, module, cls = name.split(".")
        place = Path(folder, *packages)
        if edit:
            copy = tmp_path / f"copy{len(list(tmp_path.iterdir()))}"
            place = shutil.copytree(place, copy, ignore=shutil.ignore_patterns("__pycache__"))
            for file, change in edit.items():
                before = (place / file).read_text()
                assert change(before) != before
                (place / file).write_bytes(change(before).encode())
        for count in range(1, len(packages) + 1):
            stub(".".join(packages[:count]), __path__=[str(place)])
        # What mindformers' Came imports. On "CPU" it would call an op that refuses its `eps`.
        stub("mindformers.core.context.build_context", get_context=lambda name: "GPU")
        stub(
            "mindformers.tools.register",
            MindFormerRegister=types.SimpleNamespace(register=lambda kind: lambda cls: cls),
            MindFormerModuleType=types.SimpleNamespace(OPTIMIZER="optimizer"),
        )
        stub("mindformers.core.context", is_legacy_model=bool)  # What its Muon imports.
        stub("mindformers.tools.logger", logger=logging.getLogger("mindformers"))
        return getattr(importlib.import_module(".".join([*packages, module])), cls)

    yield found
    forget()
