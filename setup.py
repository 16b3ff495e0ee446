"""Package the checkout as `vlpt_std`. Its files import each other by bare names, so that they run as scripts.

The built copies get the prefix `vlpt_std.`, so that they cannot collide with a program's own model.py or data.py.
"""

import re
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

MODULES = [path.stem for path in Path().glob("*.py") if path.stem not in ("setup", "__init__", "__main__")]
SUPPORT_PACKAGES = [".".join(path.parent.parts) for path in Path("support").rglob("__init__.py")]
BARE_IMPORT = re.compile(rf"^( *from )(?=(?:{'|'.join(MODULES)}|support)[ .].*import )", re.MULTILINE)


class BuildWithPrefix(build_py):
    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        return [module for module in super().find_package_modules(package, package_dir) if module[1] != "setup"]

    def run(self) -> None:
        super().run()
        for path in Path(self.build_lib, "vlpt_std").rglob("*.py"):
            path.write_text(BARE_IMPORT.sub(r"\1vlpt_std.", path.read_text("utf-8")), "utf-8")


is_editable = "editable_wheel" in sys.argv  # then nothing is copied, so the bare names must be importable too
setup(
    package_dir={"vlpt_std": "."},
    packages=["vlpt_std", *(f"vlpt_std.{name}" for name in SUPPORT_PACKAGES), *(SUPPORT_PACKAGES * is_editable)],
    py_modules=MODULES * is_editable,
    cmdclass={"build_py": BuildWithPrefix},
)
