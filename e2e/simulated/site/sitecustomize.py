"""Puts the simulated cards under torch, in any Python process that comes to import it."""

import ctypes
import importlib
import importlib.machinery
import sys

AFTER = {
    "torch": "e2e.simulated.operators",
    "torch._inductor.compile_fx": "e2e.simulated.inductor",
}


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name not in AFTER or not (spec := importlib.machinery.PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_on_simulated_cards(module):
            ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)  # First, so that its symbols hide the real libraries'.
            execute(module)
            importlib.import_module(AFTER[name])

        spec.loader.exec_module = execute_on_simulated_cards
        return spec


sys.meta_path.insert(0, Finder)
