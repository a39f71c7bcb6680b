"""The knobs of regional data access, and the files that are made of them."""

import json
import re
import xml.etree.ElementTree as ET

import pytest

from condor_hooks.common.errors import Error
from condor_hooks.condor import knobs
from condor_hooks.testbed.boot import DROP_INS
from condor_hooks.xrootd import catalogue, probe, region
from condor_hooks.xrootd.settings import PREFIX, Settings, load

GOOD = {"REDIRECTOR": "xrd.example", "FEDERATION": "global.example", "SERVERS": "*.a.example", "SITE": "T2_XX_A"}


def settings(**given):
    return load({PREFIX + name: value for name, value in {**GOOD, **given}.items()})


def test_the_drop_in_documents_every_knob_and_sets_none_that_is_refused():
    text = (DROP_INS / "50-condor-hooks-xrootd.conf").read_text()
    reference = knobs.reference(Settings, PREFIX)
    assert reference in text, f"the drop-in should say:\n{reference}"
    assert settings(**dict(re.findall(rf"^{PREFIX}(\w+) = (.*)", text, re.MULTILINE))) == settings()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("REDIRECTOR", "root://xrd.example"),
        ("REDIRECTOR", "xrd.example:65536"),
        ("REDIRECTOR", "xrd.example:1213"),
        ("REDIRECTOR", "xrd.example:80"),
        ("REDIRECTOR", "xrd.example\nall.export /"),
        ("REDIRECTOR", "xrd..example"),
        ("CMSD_PORT", "80"),
        ("SERVERS", "*"),
        ("SERVERS", "a.example:1094"),
        ("FEDERATION", "XRD.example:1094"),
        ("FEDERATION_CMSD", "global.example"),
        ("FEDERATION_CMSD", "global.example+:1094"),
        ("LOOKUP_TIME", "5m"),
        ("STATE_DIR", "/with space"),
        ("STATE_DIR", "/" + "x" * 64),
        ("SITE", 'T2_XX_"A"'),
        ("LOCAL_STORAGE", "data"),
        ("LOCAL_STORAGE", "/data/store"),
        ("LOCAL_STORAGE", "root://se.example//store/"),
        ("LOCAL_STORAGE", "root://se.example:0"),
        ("LOCAL_STORAGE", "davs://se.example/cms"),
        ("LOCAL_STORAGE", "/data/$HOME"),
        ("REDIRECTORS", "xrd.example"),
    ],
)
def test_a_wrong_value_is_refused_in_one_line_with_the_knobs_name(name, text):
    with pytest.raises(Error) as refusal:
        settings(**{name: text})
    (line,) = str(refusal.value).splitlines()
    assert line.startswith(f"{PREFIX}{name} = {text!r}: ")


@pytest.mark.parametrize(
    ("knob", "needs", "does_not"),
    [("SERVERS", region.redirector, catalogue.of_region), ("SITE", catalogue.of_region, region.redirector)],
)
def test_a_file_needs_only_its_own_knobs(knob, needs, does_not):
    assert does_not(settings(**{knob: ""})) == does_not(settings())
    with pytest.raises(Error, match=f"^{PREFIX}{knob} is not set"):
        needs(settings(**{knob: ""}))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("root://se.example", "root://se.example:1094//store/f"),
        ("root://se.example:1095//", "root://se.example:1095//store/f"),
        ("root://se.example//pnfs/cms/", "root://se.example:1094//pnfs/cms/store/f"),
        ("root://se.example/pnfs/cms", "root://se.example:1094//pnfs/cms/store/f"),
        ("/gpfs/cms", "file:/gpfs/cms/store/f"),
        ("/", "file:/store/f"),
    ],
)
def test_the_catalogue_goes_from_local_storage_to_the_region_to_the_federation(text, name):
    given = catalogue.of_region(settings(LOCAL_STORAGE=text))
    prefixes = {one["volume"]: one["protocols"][0]["prefix"] for one in json.loads(catalogue.storage_json(given))}
    order = ET.fromstring(catalogue.site_local_config(given)).findall("site/data-access/catalog")
    names = [prefixes[one.get("volume")] + "/store/f" for one in order]
    assert names == [name, "root://xrd.example:1094//store/f", "root://global.example:1094//store/f"]


def test_the_region_joins_the_federation_only_if_told_to():
    assert "all.manager meta" not in region.redirector(settings())
    assert "\nall.manager meta eu.example+:1213\n" in region.redirector(settings(FEDERATION_CMSD="eu.example+:1213"))


def test_members_are_read_with_or_without_a_port():
    listing = "[::192.0.2.1]:1094 Server Read\n[::192.0.2.2] Server Read\n[2001:db8::3]:1094 Server ReadWrite\n"
    assert probe.located(listing) == ["192.0.2.1", "192.0.2.2", "2001:db8::3"]
