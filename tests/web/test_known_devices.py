from dataclasses import replace

import pytest

from runcast.base.errors import RuncastError
from runcast.hardware.catalogue import find_device, save_device
from runcast.results.store.database import Database
from runcast.web.known_devices import device_named, known_devices


@pytest.fixture
def public():
    save_device(replace(find_device("raspberry-pi-5"), name="prototype", title="", aliases=()))
    with Database() as database:
        return known_devices(database, own_devices=False)


def test_a_visitor_names_machines_as_on_the_command_line(public):
    typed = ("M4 Pro 48GB", "Intel 265K", "m2-max-cpu", "H100")
    names = [device_named(name, public).name for name in typed]
    assert names == ["m4-pro-48gb", "core-ultra-7-265k", "m2-max-cpu", "h100-sxm"]


@pytest.mark.parametrize("name", ["local", "local-cpu", "prototype", "prototype-16gb"])
def test_a_visitor_learns_nothing_of_the_servers_machine_or_its_owners(public, name):
    with pytest.raises(RuncastError, match="unknown device"):
        device_named(name, public)
