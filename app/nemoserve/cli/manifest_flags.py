"""The flags of `nemoserve manifest`."""

import argparse


def add_manifest_flags(parser: argparse.ArgumentParser) -> None:
    flag = parser.add_argument
    flag("config", nargs="?", metavar="CONFIG", help="default: serve_config.yaml")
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
    flag("--in-place", action="store_true", help="start no second cluster for an upgrade; you patch the running one")
    flag(
        "--deployed", metavar="FILE", help="the RayService as it runs now, whose worker groups are to keep their order"
    )
    job = parser.add_mutually_exclusive_group().add_argument
    job("--batch", nargs=2, metavar=("INPUT", "OUTPUT"), help="print a RayJob that runs this batch")
    job("--selftest", nargs=2, type=int, metavar=("TP", "PP"), help="print a RayJob that runs `nemoserve selftest`")
