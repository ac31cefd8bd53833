"""ARC's names, states, descriptions and delegations, with no server."""

import ssl
import subprocess
from xml.etree.ElementTree import fromstring

import pytest
from classad2 import ClassAd
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

from gridmanager.core.failures import CallError
from gridmanager.core.ids import MalformedError
from gridmanager.drivers import parse_job_id, parse_resource
from gridmanager.drivers.arc import adl, delegation, staging, states
from gridmanager.drivers.transfers import UnfitError
from gridmanager_sandbox.certificates import Authority

USUAL = "https://ce.example.org:443/arex/rest/1.0"
NAMESPACES = {"": adl.ADL}


@pytest.mark.parametrize(
    ("resource", "url"),
    [
        pytest.param("arc ce.example.org", USUAL, id="only the host"),
        pytest.param("ARC CE.Example.org:443 a remark", USUAL, id="another spelling"),
        pytest.param("arc https://ce.example.org/arex/", USUAL, id="the service"),
        pytest.param(f"arc {USUAL}", USUAL, id="the whole URL"),
        pytest.param("arc ce:8443/other", "https://ce:8443/other/rest/1.0", id="a port and a path"),
        pytest.param("arc [::1]", "https://[::1]:443/arex/rest/1.0", id="IPv6"),
    ],
)
def test_forms_of_a_resource(resource, url):
    assert parse_resource(resource).key == url
    assert parse_job_id(f"{parse_resource(resource)} 2b3") == (parse_resource(resource), "2b3")


@pytest.mark.parametrize(
    ("resource", "name", "called"),
    [
        pytest.param("arc ce.example.org", "CE.example.org", True, id="the port is implied"),
        pytest.param("arc ce.example.org", "ce.example.org:443", True, id="the port is given"),
        pytest.param("arc ce.example.org:8443", "ce.example.org", False, id="another port"),
        pytest.param("condor ce.example.org:443 pool", "ce.example.org", False, id="a schedd's name is exact"),
    ],
)
def test_a_site_by_its_name(resource, name, called):
    assert parse_resource(resource).is_called(name) is called


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        pytest.param(parse_resource, "arc", id="no host"),
        pytest.param(parse_resource, "arc http://ce", id="no TLS"),
        pytest.param(parse_resource, "arc ce:70000", id="no such port"),
        pytest.param(parse_resource, "arc user@ce", id="a user"),
        pytest.param(parse_resource, "arc ce/arex?x", id="a query"),
        pytest.param(parse_job_id, "arc ce", id="no id"),
        pytest.param(parse_job_id, "arc ce ../x", id="an id that is a path"),
    ],
)
def test_malformed_names(parse, text):
    with pytest.raises(MalformedError):
        parse(text)


@pytest.mark.parametrize(
    ("known", "said", "proven", "word"),
    [
        pytest.param("ACCEPTING", "PREPARING", False, "PREPARING", id="waiting needs no proof"),
        pytest.param("SUBMITTING", "RUNNING", False, "SUBMITTING", id="RUNNING may mean queuing"),
        pytest.param("SUBMITTING", "RUNNING", True, "RUNNING", id="unless it is proven"),
        pytest.param("RUNNING", "FINISHED", False, "RUNNING", id="an end with no details yet"),
        pytest.param("RUNNING", "ACCEPTED", True, "RUNNING", id="the cache steps back"),
        pytest.param("RUNNING", "QUEUING", True, "QUEUING", id="the batch system requeues it"),
        pytest.param("QUEUING", "KILLING", True, "QUEUING", id="a word that says nothing"),
        pytest.param(None, "NOVEL", True, "SUBMITTING", id="and nothing known"),
    ],
)
def test_which_word_is_believed(known, said, proven, word):
    assert states.believed(known, said, proven) == word


def described(**attributes):
    ad = ClassAd({"Cmd": "/bin/true", "TransferExecutable": False, "Iwd": "/", **attributes})
    return fromstring(adl.printed(adl.describe(ad, "ap#1.0#7", staging.inputs(ad, None), None)))


def texts(description, path):
    return [each.text or "" for each in description.iterfind(path, NAMESPACES)]


@given(st.lists(st.text("<>&'\" \t\r\n]!-/aé;", max_size=12), max_size=4))
def test_arguments_stay_text(arguments):
    line = " ".join("'{}'".format(each.replace("'", "''")) for each in arguments)
    assert texts(described(Arguments=line), "Application/Executable/Argument") == arguments


@pytest.mark.parametrize(
    ("attributes", "problem"),
    [
        pytest.param({"ArcResources": "</Resources><Resources>"}, "arc_resources is not well", id="it closes its own"),
        pytest.param({"ArcApplication": "<!--"}, "arc_application is not well", id="a comment left open"),
        pytest.param({"ArcDataStaging": '<!DOCTYPE a [<!ENTITY b "c">]>'}, "is not well", id="an entity"),
        pytest.param({"ArcResources": "<a>" * 40 + "</a>" * 40}, "nested more than", id="too deep"),
        pytest.param({"ArcDataStaging": "<InputFile><Name>x</Name></InputFile>"}, "no Source", id="it would wait"),
        pytest.param({"ArcRte": "../X"}, "name of a runtime environment", id="a path for an environment"),
        pytest.param({"Arguments": "'open"}, "not closed", id="a quote"),
        pytest.param({"Arguments": "bell\a"}, "XML can't carry", id="a control character"),
        pytest.param({"TransferOutput": "../up"}, "can't be the name", id="an output outside the folder"),
        pytest.param({"TransferInput": "/absent"}, "can't read /absent", id="no input"),
        pytest.param({"TransferInput": "/dev/zero"}, "is not a file", id="a device"),
        pytest.param({"TransferInput": "https://a/x, https://b/x"}, "would both be x", id="one name twice"),
    ],
)
def test_jobs_that_cannot_be_described(attributes, problem):
    with pytest.raises(UnfitError, match=problem):
        described(**attributes)


@pytest.mark.parametrize(
    ("attributes", "heading"),
    [
        pytest.param({"TransferInput": "/absent"}, "File stage-in failed", id="no input"),
        pytest.param({"TransferInput": "/dev/zero"}, "File stage-in failed", id="a device"),
        pytest.param({"Arguments": "'open"}, "Failed to read job arguments", id="arguments"),
        pytest.param({"Environment": "A='open"}, "Failed to read job environment", id="environment"),
    ],
)
def test_a_hold_reason_begins_as_the_stock_gridmanagers(attributes, heading):
    with pytest.raises(UnfitError) as raised:
        described(**attributes)
    assert raised.value.heading == heading


@pytest.mark.parametrize(
    ("given", "in_all", "on_a_host"),
    [
        pytest.param("", "8", "8", id="nothing"),
        pytest.param("<NumberOfSlots>4</NumberOfSlots>", "4", "4", id="fewer"),
        pytest.param("<NumberOfSlots>16</NumberOfSlots>", "16", "8", id="more"),
        pytest.param("<SlotsPerHost>16</SlotsPerHost>", "16", "16", id="more on one host"),
        pytest.param("<SlotsPerHost>2</SlotsPerHost>", "8", "2", id="fewer on one host"),
    ],
)
def test_arc_resources_wins_over_request_cpus(given, in_all, on_a_host):
    description = described(RequestCpus=8, ArcResources=f"<SlotRequirement>{given}</SlotRequirement>")
    found = [texts(description, f"Resources/SlotRequirement/{name}") for name in ("NumberOfSlots", "SlotsPerHost")]
    assert found == [[in_all], [on_a_host]]


def test_a_job_whose_files_are_all_urls_still_waits_for_us():
    description = described(TransferInput="https://a/in", TransferOutput="out", TransferOutputRemaps="out=https://a/o")
    assert texts(description, "DataStaging/InputFile/Name") == ["in", staging.GATE]
    assert texts(description, "DataStaging/OutputFile/Target/*") == ["https://a/o", "true"]


def test_a_folder_goes_by_name_or_by_its_contents(tmp_path):
    for name in ("whole/deep/a b", "contents/c"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    description = described(Iwd=str(tmp_path), TransferInput="whole, contents/")
    assert texts(description, "DataStaging/InputFile/Name") == ["whole/deep/a b", "c"]


@pytest.mark.parametrize("version", [pytest.param(0, id="ARC 7"), pytest.param(2, id="ARC 6")])
def test_a_delegation_is_signed_by_the_proxy_and_holds_no_key(version):
    key, proxy = ec.generate_private_key(ec.SECP256R1()), Authority().proxy("ann", 3600)
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).add_extension(
        x509.SubjectAlternativeName([x509.DNSName("long-enough-for-two-byte-lengths." * 6 + "org")]), False
    )
    der = request.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.DER)
    pem = ssl.DER_cert_to_PEM_cert(der.replace(b"\x02\x01\x00", bytes([2, 1, version]), 1))
    chain = delegation.signed(pem.replace("CERTIFICATE", "CERTIFICATE REQUEST").encode(), proxy)

    made, *rest = x509.load_pem_x509_certificates(chain)
    made.verify_directly_issued_by(rest[0])
    assert rest == x509.load_pem_x509_certificates(proxy) and b"PRIVATE" not in chain
    assert (made.public_key(), made.not_valid_after_utc) == (key.public_key(), rest[0].not_valid_after_utc)
    with pytest.raises(CallError, match="can't be read"):
        delegation.signed(b"<html>", proxy)


def any_request():
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "site")])
    request = x509.CertificateSigningRequestBuilder(name).sign(ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    return request.public_bytes(serialization.Encoding.PEM)


@pytest.mark.parametrize("path_length", [None, 1, 5, 127])
def test_openssl_verifies_the_delegation_of_a_proxy_with_a_path_length(tmp_path, path_length):
    authority = Authority()
    (tmp_path / "ca").write_bytes(authority.certificate)
    (tmp_path / "chain").write_bytes(delegation.signed(any_request(), authority.proxy("ann", 3600, path_length)))
    verify = ["openssl", "verify", "-allow_proxy_certs", "-CAfile", "ca", "-untrusted", "chain", "chain"]
    assert subprocess.run(verify, cwd=tmp_path, capture_output=True, check=False).stdout == b"chain: OK\n"


def test_a_proxy_that_forbids_delegation_is_not_delegated():
    with pytest.raises(CallError, match="allows no delegation"):
        delegation.signed(any_request(), Authority().proxy("ann", 3600, path_length=0))
