"""Headless Chromium that talks to loopback alone."""

import contextlib
import os
import shutil

import pytest
from selenium import webdriver


@contextlib.contextmanager
def chromium(width=1400, height=900):
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("chromium and chromedriver are not on the PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    switches = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"]
    switches += ["disable-background-networking", "disable-component-update"]
    switches += ["host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    switches += [f"window-size={width},{height}", *["no-sandbox"] * (os.geteuid() == 0)]
    for switch in switches:
        options.add_argument(f"--{switch}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser
