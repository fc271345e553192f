"""`harness regrade`."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None: ...


def run(options: argparse.Namespace, flags: list[str]) -> None: ...
