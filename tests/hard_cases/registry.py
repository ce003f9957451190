"""Collects the cases."""

import torch

CASES = []
CPU_ONLY = set()


def case(program):
    CASES.append(program)
    return program


def cpu_case(program):
    CPU_ONLY.add(program)
    return case(program)


def device_type():
    return torch.get_default_device().type
