"""The table of partitionable resources that ends a terminate event."""

from collections import defaultdict

from gridmanager.access_point.eventlog.fields import Scalar, attribute_names, line, literal, scalar
from gridmanager.bindings.ads import Ad, text

# The list of resources comes from the site, so its size needs a bound.
MOST_RESOURCES = 64
LONGEST_NAME = 64

_USAGES = ("Usage", "AverageUsage", "MemoryUsage", "MemoryAverageUsage")
_DURATIONS = {"TimeExecuteUsage": "ActivationExecutionDuration", "TimeSlotBusyUsage": "ActivationDuration"}
_UNITS = {
    "Disk": " (KB)",
    "Gpus": " (Average)",
    "GpusMemory": " (MB)",
    "Memory": " (MB)",
    "TimeExecute": " (s)",
    "TimeSlotBusy": " (s)",
}


def _resources(listing: str | None) -> list[str]:
    return ["Cpus", "Disk", "Memory"] if listing is None else list(attribute_names(listing)[:MOST_RESOURCES])


def usage_attributes(listing: str | None) -> list[str]:
    """All that `usage_fields` reads of a job with this `ProvisionedResources`."""
    forms = ("{}Provisioned", "Request{}", "Assigned{}", *(f"{{}}{usage}" for usage in _USAGES))
    resources = [name[:LONGEST_NAME].capitalize() for name in _resources(listing)]
    return [*(form.format(resource) for resource in resources for form in forms), *_DURATIONS.values()]


def usage_fields(ad: Ad) -> dict[str, Scalar]:
    """What the job asked for, got and used, under the names that the event gives them."""
    names = _resources(text(ad, "ProvisionedResources"))
    fields: dict[str, Scalar] = {}
    for name in names:
        resource = name[:LONGEST_NAME].capitalize()
        _copy_amount(ad, f"{resource}Provisioned", fields, name[:LONGEST_NAME])
        for attribute in (f"Request{resource}", *[resource + usage for usage in _USAGES]):
            _copy_amount(ad, attribute, fields, attribute)
        if assigned := line(ad, f"Assigned{resource}"):
            fields[f"Assigned{resource}"] = assigned
    if names:
        for field, attribute in _DURATIONS.items():
            _copy_amount(ad, attribute, fields, field)
    return fields


def _copy_amount(ad: Ad, attribute: str, fields: dict[str, Scalar], field: str) -> None:
    amount = scalar(ad, attribute)
    if amount is not None and not isinstance(amount, str):
        fields[field] = amount


def usage_table(fields: dict[str, Scalar]) -> str:
    """Readers find the cells by their columns, so the widths are part of the format."""
    if not fields:
        return ""
    columns: defaultdict[str, dict[str, str]] = defaultdict(dict)
    labels: dict[str, str] = {}
    for field, amount in fields.items():
        column, resource = _place(field)
        labels.setdefault(resource.lower(), resource)
        columns[column][resource.lower()] = _cell(amount)
    used, requested, allocated = (_align(columns[column]) for column in ("used", "requested", "allocated"))
    assigned = columns["assigned"]
    label_width = max(12, *map(len, labels)) + 8
    widths = [max([least, *map(len, cells.values())]) for least, cells in ((8, used), (8, requested), (9, allocated))]
    cells = " : %{}s %{}s %{}s %s\n".format(*widths)
    rows = [
        "\tPartitionable Resources".ljust(label_width + 4)
        + cells % ("Usage", "Request", "Allocated" if allocated else "", "Assigned" if assigned else "")
    ]
    for key, label in sorted(labels.items()):
        row = (used.get(key, ""), requested.get(key, ""), allocated.get(key, ""), assigned.get(key, ""))
        rows.append("\t   " + (label + _UNITS.get(label, "")).ljust(label_width) + cells % row)
    return "".join(rows)


def _place(field: str) -> tuple[str, str]:
    """The column and the row of a field."""
    if field.startswith("Request"):
        return "requested", field.removeprefix("Request") or field
    if field.startswith("Assigned"):
        return "assigned", field.removeprefix("Assigned") or field
    if field.endswith("Usage"):
        return "used", field.removesuffix("Usage").removesuffix("Average") or field
    return "allocated", field


def _cell(amount: Scalar) -> str:
    if isinstance(amount, float):
        return str(int(amount)) if amount.is_integer() else f"{amount:.2f}"
    return literal(amount)


def _align(cells: dict[str, str]) -> dict[str, str]:
    """Lines whole numbers up with the decimal points in their column."""
    if "." not in "".join(cells.values()):
        return cells
    return {key: f"{cell}   " if cell.isdigit() else cell for key, cell in cells.items()}
