"""x"""
from superneurons._plan.trace import Host
class Hosts:
    def __init__(self, device, core): self.d=device
    def measure(self): return Host(25e-6, runs_ahead=not self.d.runs_on_host)
