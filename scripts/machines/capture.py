"""Reads what `nvidia-smi -q` or `nvidia-smi -q -x` printed, with any `nvlink -s` beside it."""

import re
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree


@dataclass
class Card:
    """Each value is under its path, such as `/PCI/Bus` or `/pci/pci_bus`."""

    driver: str
    values: dict[str, str]
    processes: int
    # Whether each NVLink is up, if the capture says.
    nvlinks: list[bool]

    def all(self, path: str) -> list[str]:
        """The values that the card gave, of those whose paths end with this pattern."""
        found = [it for key, it in self.values.items() if re.search(f"/(?:{path})$", key)]
        return [it for it in found if it and not re.match(r"N/A|Requested func|Unknown|\[", it)]

    def text(self, path: str) -> str | None:
        return next(iter(self.all(path)), None)

    def number(self, path: str) -> float | None:
        """Their sum, without units."""
        numbers = [float(re.split("[ x]", it)[0]) for it in self.all(path)]
        return sum(numbers) if numbers else None

    def is_set(self, path: str) -> bool | None:
        text = self.text(path)
        return None if text is None else text in ("Yes", "Active", "Enabled")


def leaves(element: ElementTree.Element, path: str = "") -> dict[str, str]:
    found = {} if len(element) else {path: (element.text or "").strip()}
    for child in element:
        found |= leaves(child, f"{path}/{child.tag}")
    return found


def assumed_nvlinks(gpu: ElementTree.Element) -> list[bool]:
    """The XML has no links. These machines were in service, so all of them are taken to be up."""
    if gpu.findtext("fabric/state") == "Completed":
        return [True] * 18
    return [True] * 12 if "A100-SXM" in gpu.findtext("product_name", "") else []


def from_xml(text: str) -> list[Card]:
    log = ElementTree.fromstring(text)
    driver = log.findtext("driver_version", "")
    kinds = [[it.text or "" for it in gpu.findall("processes/*/type")] for gpu in log.iter("gpu")]
    return [
        Card(driver, leaves(gpu), sum("C" in kind for kind in own), assumed_nvlinks(gpu))
        for gpu, own in zip(log.iter("gpu"), kinds)
    ]


def from_text(log: str, nvlinks: list[list[bool]]) -> list[Card]:
    head, *gpus = re.split(r"(?m)^GPU [0-9A-F]{8}:.*$", log)
    driver = re.findall(r"Driver Version +: (\S+)", head)[0]
    cards = []
    for index, gpu in enumerate(gpus):
        values: dict[str, str] = {}
        path: list[str] = []
        for indent, key, value in re.findall(r"(?m)^( +)(\S.*?) *(?: : (.*))?$", gpu):
            path[len(indent) // 4 - 1 :] = [key]
            values.setdefault("/" + "/".join(path), value.strip())
        processes = len(re.findall(r"(?m)^ +Type +: \S*C", gpu))
        cards.append(Card(driver, values, processes, (nvlinks[index:] or [[]])[0]))
    return cards


def read(file: Path) -> list[list[Card]]:
    """The machine's cards, once for each query in the file."""
    text = file.read_text()
    if text.lstrip().startswith("<"):
        return [from_xml(text)]
    head, *logs = text.split("==============NVSMI LOG==============")
    links = [re.findall(r"Link \d+: (.*)", gpu) for gpu in re.split(r"(?m)^GPU \d+:", head)]
    nvlinks = [["inactive" not in link for link in gpu] for gpu in links if gpu]
    return [from_text(log, nvlinks) for log in logs]
