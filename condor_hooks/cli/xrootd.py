"""Commands for regional data access."""

from __future__ import annotations

import argparse

from condor_hooks.common.errors import Error
from condor_hooks.condor import config
from condor_hooks.xrootd import catalogue, probe, region, settings

_CONFIGURATIONS = {"redirector.cfg": region.redirector, "server.cfg": region.server}
_CATALOGUES = {"site-local-config.xml": catalogue.site_local_config, "storage.json": catalogue.storage_json}


def register(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    xrootd = commands.add_parser("xrootd", help="a regional xrootd redirector, and the CMS catalogue that uses it")
    actions = xrootd.add_subparsers(required=True, metavar="ACTION")
    render = actions.add_parser("render", help="print a configuration file, made from this host's knobs")
    render.add_argument("file", choices=[*_CONFIGURATIONS, *_CATALOGUES])
    render.add_argument("--site", type=str.upper, help="on a bridge: the catalogue for this site's isolated nodes")
    render.set_defaults(run=_render)
    check = actions.add_parser("check", help="check the knobs, and ask each service that they name")
    check.add_argument("--offline", action="store_true", help="ask no service, as before the redirector's first start")
    check.set_defaults(run=_check)
    actions.add_parser("daemon", help="run the redirector, as condor_master does").set_defaults(run=_daemon)


def _render(arguments: argparse.Namespace) -> None:
    if arguments.file in _CATALOGUES:
        found = _of_nodes(arguments.site) if arguments.site else catalogue.of_region(settings.load(config.read()))
        print(_CATALOGUES[arguments.file](found), end="")
    elif arguments.site:
        raise Error(f"--site goes only with {' and '.join(_CATALOGUES)}")
    else:
        print(_CONFIGURATIONS[arguments.file](settings.load(config.read())), end="")


def _of_nodes(name: str) -> catalogue.Catalogue:
    from condor_hooks.config import loading
    from condor_hooks.data.storage import urls

    sites = loading.load(config.read()).hpc_sites
    if name not in sites:
        raise Error(f"{name!r} is not in CONDOR_HOOKS_SITES: choose from {', '.join(sites) or 'none'}")
    staging = sites[name].staging
    found = [urls.parse(prefix.fixed_url) for prefix in staging.storage]
    folders = [("{}:{}".format(*url.address), url.path) for url in found if url.protocol == urls.XROOTD]
    site_name = next(iter(sites[name].types.values())).site_name
    return catalogue.of_isolated_nodes(site_name, [pair for pair in folders if pair[0] in staging.xrootd_servers])


def _check(arguments: argparse.Namespace) -> None:
    knobs = config.read()
    loaded = settings.load(knobs)
    problems = probe.offline(loaded, knobs)
    if not (problems or arguments.offline):
        for result in probe.services(loaded):
            if result.wrong:
                problems.append(str(result))
            else:
                print(result, flush=True)
    if problems:
        raise Error("\n".join(problems))
    print("The knobs are good.")


def _daemon(_arguments: argparse.Namespace) -> None:
    from condor_hooks.xrootd.daemon import main

    main()
