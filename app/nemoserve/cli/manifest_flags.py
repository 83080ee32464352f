"""The flags of `nemoserve manifest`."""

import argparse


def add_manifest_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("config", nargs="?", default="serve_config.yaml", metavar="CONFIG")
    flag("--name", help="default: nemoserve")
    flag("--namespace")
    flag("--image", help="one built from cluster/Dockerfile (default: nemoserve:VERSION)")
    flag("--device", choices=("cuda", "cpu", "neuron"), help="what `device: auto` becomes (default: cuda)")
    flag("--service-account")
    flag("--keys-secret", help="holds NEMOSERVE_API_KEYS and NEMOSERVE_ADMIN_KEYS (default: nemoserve-keys)")
    flag("--secret", action="append", dest="secrets", metavar="NAME", help="each key becomes a variable, as HF_TOKEN")
    for name, form, summary in (
        ("volume", "CLAIM:PATH[:ro]", "a claim to mount, in place of a default one if PATH is the same"),
        ("node-selector", "LABEL=VALUE", "for the workers"),
        ("toleration", "KEY[=VALUE][:EFFECT]", "for the workers"),
        ("resource", "NAME=AMOUNT", "of each worker pod, such as memory=200Gi or vpc.amazonaws.com/efa=4"),
    ):
        flag(f"--{name}", action="append", default=[], metavar=form, help=f"{summary}; may be repeated")
    flag("--redis", metavar="HOST:PORT", help="keep Ray's state there, so that replicas outlive the head")
    flag("--in-place", action="store_true", help="start no second cluster for an upgrade")
    flag("--batch", nargs=2, metavar=("INPUT", "OUTPUT"), help="print a RayJob that runs this batch")
