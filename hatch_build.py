"""Compiles opweld's native code during `pip install`, with opweld's own builder."""

import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np
from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeCode(BuildHookInterface):
    def initialize(self, version, build_data):
        source = Path(self.root, "src")
        sys.path.insert(0, str(source))
        from opweld.build.native import build_all

        if version == "editable":
            build_all(np.get_include(), source / "opweld")
            return
        self.staging = Path(tempfile.mkdtemp())
        for library in build_all(np.get_include(), self.staging / "opweld"):
            build_data["force_include"][str(library)] = str(library.relative_to(self.staging))
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version, build_data, artifact_path):
        if version != "editable":
            shutil.rmtree(self.staging)
