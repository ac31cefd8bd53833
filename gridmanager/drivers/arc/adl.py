"""A job's description in ADL. It is built as a tree, so that no text of a job's can become markup."""

import os
import pyexpat  # noqa: F401  (ElementTree would load it late, when the child can't read it)
import re
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, register_namespace, tostring

from gridmanager.bindings.ads import Ad, number, text
from gridmanager.drivers import command_line, transfers
from gridmanager.drivers.arc import staging
from gridmanager.drivers.transfers import File, UnfitError

ADL = "http://www.eu-emi.eu/es/2010/12/adl"
NORDUGRID = "http://www.nordugrid.org/es/2011/12/nordugrid-adl"
# Beyond these the site's parser would give up, and with it on the other jobs of the batch.
DEEPEST = 30
LARGEST = 2**20
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")

register_namespace("", ADL)
register_namespace("ng-adl", NORDUGRID)


def _tag(name: str) -> str:
    return f"{{{ADL}}}{name}"


def _add(parent: Element, name: str, content: object = None) -> Element:
    child = SubElement(parent, _tag(name))
    child.text = None if content is None else str(content)
    return child


def _raw(ad: Ad, attribute: str, name: str, option: str) -> Element:
    """The element, holding what the job gives for it. That is parsed alone, so it can't close the element."""
    given = text(ad, attribute) or ""
    try:
        element = fromstring(f'<{name} xmlns="{ADL}" xmlns:ng-adl="{NORDUGRID}">{given}</{name}>')
    except (ParseError, UnicodeError) as error:
        raise UnfitError(f"{option} is not well-formed XML: {str(error).partition(':')[0]}") from None
    level = [element]
    for _ in range(DEEPEST):
        level = [child for each in level for child in each]
    if level:
        raise UnfitError(f"{option} is nested more than {DEEPEST} deep")
    return element


def _application(ad: Ad, spool: str | None) -> Element:
    application = Element(_tag("Application"))
    executable, program = _add(application, "Executable"), transfers.program(ad, spool)
    _add(executable, "Path", program.name if program else text(ad, "Cmd"))
    for argument in command_line.arguments(ad):
        _add(executable, "Argument", argument)
    if stdin := transfers.stream(ad, "In"):
        _add(application, "Input", os.path.basename(stdin))
    for attribute, name, file in (("Out", "Output", staging.STDOUT), ("Err", "Error", staging.STDERR)):
        if transfers.stream(ad, attribute):
            _add(application, name, file)
    for name, content in command_line.environment(ad).items():
        variable = _add(application, "Environment")
        _add(variable, "Name", name)
        _add(variable, "Value", content)
    application.extend(_raw(ad, "ArcApplication", "Application", "arc_application"))
    return application


def _resources(ad: Ad) -> Element:
    resources = _raw(ad, "ArcResources", "Resources", "arc_resources")
    if (cores := number(ad, "RequestCpus") or 1) > 1:
        slots = resources.find(_tag("SlotRequirement"))
        slots = _add(resources, "SlotRequirement") if slots is None else slots
        # A site refuses more slots on one host than there are in all, so the number that we add gives way.
        for name, other, fitting in (("NumberOfSlots", "SlotsPerHost", max), ("SlotsPerHost", "NumberOfSlots", min)):
            if slots.find(_tag(name)) is None:
                given = (slots.findtext(_tag(other)) or "").strip()
                _add(slots, name, fitting(cores, int(given)) if re.fullmatch("[0-9]{1,9}", given) else cores)
    memory = number(ad, "RequestMemory")
    if memory is not None and resources.find(_tag("IndividualPhysicalMemory")) is None:
        _add(resources, "IndividualPhysicalMemory", memory * 2**20)
    if queue := text(ad, "BatchQueue"):
        _add(resources, "QueueName", queue)
    for name, *options in filter(None, map(str.split, (text(ad, "ArcRte") or "").split(","))):
        environment = _add(resources, "RuntimeEnvironment")
        _add(environment, "Name", name)
        for option in options:
            _add(environment, "Option", option)
    for each in resources.iterfind(f"{_tag('RuntimeEnvironment')}/{_tag('Name')}"):
        if ".." in (each.text or "").split("/"):  # The site would refuse it in the words that it has for a full disk.
            raise UnfitError(f"{each.text!r} can't be the name of a runtime environment")
    return resources


def _data_staging(ad: Ad, inputs: list[File]) -> Element:
    element = _raw(ad, "ArcDataStaging", "DataStaging", "arc_data_staging")
    sent = {each.name for each in inputs if not each.is_url}
    for given in element.findall(_tag("InputFile")):
        if given.find(_tag("Source")) is None and (name := given.findtext(_tag("Name"))) not in sent:
            raise UnfitError(f"arc_data_staging names the input {name}, which has no Source and is no file of the job")
    for kind, end, files in (("InputFile", "Source", inputs), ("OutputFile", "Target", staging.outputs(ad))):
        named = {each.findtext(_tag("Name")) for each in element.findall(_tag(kind))}
        for file in (each for each in files if not (each.is_url and each.name in named)):
            entry = _add(element, kind)
            _add(entry, "Name", file.name)
            if file.is_url:
                _add(place := _add(entry, end), "URI", file.place)
                if end == "Target":  # To ARC, an exit code other than 0 is a failure.
                    _add(place, "UseIfFailure", "true")
            if file.executable:
                _add(entry, "IsExecutable", "true")
    return element


def describe(ad: Ad, global_id: str, inputs: list[File], spool: str | None) -> Element:
    """Raises UnfitError."""
    description = Element(_tag("ActivityDescription"))
    _add(_add(description, "ActivityIdentification"), "Name", global_id)
    description.extend([_application(ad, spool), _resources(ad), _data_staging(ad, inputs)])
    return description


def delegate(description: Element, delegation: str) -> None:
    SubElement(description[-1], f"{{{NORDUGRID}}}DelegationID").text = delegation


def printed(description: Element) -> bytes:
    """Raises UnfitError."""
    markup = tostring(description, encoding="unicode")
    if found := _NOT_XML.search(markup):
        raise UnfitError(f"its arguments, environment or file names hold {found[0]!a}, which XML can't carry")
    if len(markup) > LARGEST:
        raise UnfitError(f"its description would be larger than {LARGEST:,} bytes")
    return markup.replace("\r", "&#13;").encode()
