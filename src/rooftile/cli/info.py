"""Show versions, the device, its profile, and the back end that each op gets."""

import argparse

import torch

import rooftile
from rooftile.bench.results import versions
from rooftile.cli.arguments import checked_device
from rooftile.ops import dispatch
from rooftile.runtime import devices


def configure(parser: argparse.ArgumentParser) -> None:
    """Add nothing, since this command takes no arguments."""


def run(args: argparse.Namespace) -> int:
    _section("Versions", versions(rooftile.__version__))
    device = checked_device()
    profile = devices.profile_for(device)
    _section("Device", {"name": devices.device_name(device), "torch device": str(device), "profile": profile.name})
    _section("Back ends", {op: "{} ({})".format(*dispatch.explain(op, device, torch.float32)) for op in dispatch.OPS})
    return 0


def _section(title: str, rows: dict[str, str]) -> None:
    print(title)
    for name, value in rows.items():
        print(f"  {name:<23} {value}")
