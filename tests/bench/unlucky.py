"""Stages for the GPU suite that measure one thing, and then end as their names say."""

import json
import os
import time


def run_stage(name, *_, progress):
    progress(json.dumps(["plugins_ms", 0.1]))
    {"crashes": os.abort, "hangs": lambda: time.sleep(60), "works": lambda: None}[name]()
