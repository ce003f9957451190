"""x"""

from superneurons._plan.trace import Host


class Hosts:
    def __init__(self, device, core):
        self.d = device
        self.n = core.NAME == "native"

    def measure(self):
        return Host(25e-6, 9e-6 if self.n else 120e-6, runs_ahead=not self.d.runs_on_host)
