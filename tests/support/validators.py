"""External validators of a report file. Each returns its errors and warnings, so a valid file gives an empty list."""

import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.requirements import require_program

_DCIODVFY_IGNORED_LINE = re.compile(
    # These are type 2 in an SR, so they are empty when the film has no value.
    r"Warning - Missing attribute or value that would be needed to build DICOMDIR - (Patient ID|Study (ID|Date|Time))$"
    # A name is copied exactly from the film.
    r"|Warning - Value dubious for this VR .* Retired Person Name form$"
    # Its 2022 tables lack Device UID in Contributing Equipment. Any other unexpected attribute has its own line.
    r"|Warning - Attribute is not present in standard DICOM IOD - \(0x0018,0x1002\)"
    r"|Warning - Dicom dataset contains attributes not present in standard DICOM IOD"
    # It recognises no private coding scheme, although PS3.3 8.2 allows those that start with 99.
    r"|Warning - Unrecognized defined term <99CXRD> for value 1 of attribute <Coding Scheme Designator>$"
    # The name of the detected IOD.
    r"|((Comprehensive|BasicText)SR|SCImage|GrayscaleSoftcopyPresentationState)$"
)
_DSRDUMP_IGNORED_PREFIX = "W: The VR checker does not support this Specific Character Set"
_DCMPSCHK_IGNORED_LINE = re.compile(r"W: Testing:|W: Test passed\.$|\s*$")
_JAVA_OPTIONS = (
    "--class-path=/usr/share/java/pixelmed.jar",
    # PixelMed's stylesheet exceeds the JDK's default XPath limits.
    "-Djdk.xml.xpathExprOpLimit=0",
    "-Djdk.xml.xpathExprGrpLimit=0",
    "-Djdk.xml.xpathTotalOpLimit=0",
    # The process is too short-lived to benefit from the optimising compiler.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Xmn256m",  # compiling the stylesheets allocates heavily
)
_PIXELMED_SERVER_SOURCE = Path(__file__).with_name("PixelMedServer.java")
_PIXELMED_END_MARKER = "END OF FILE"
_PIXELMED_REQUIRED_LINES = ("Root Template Validation Complete", "IOD validation complete")


def run_dciodvfy(path):
    """Check attributes and values against the IOD with dicom3tools. It does not check SR templates."""
    return [line for line in _run_validator("dciodvfy", path) if not _DCIODVFY_IGNORED_LINE.match(line)]


def run_dsrdump(path):
    """Check the header, content items and relationship constraints of an SR with DCMTK."""
    return [line for line in _run_validator("dsrdump", path) if not line.startswith(_DSRDUMP_IGNORED_PREFIX)]


def run_dcmpschk(path):
    """Check a Grayscale Softcopy Presentation State with DCMTK."""
    return [line for line in _run_validator("dcmpschk", path) if not _DCMPSCHK_IGNORED_LINE.match(line)]


@contextmanager
def start_pixelmed():
    """Yield a function that checks an SR against its template with PixelMed.

    One JVM validates all files, because most of the time of a single run is spent compiling stylesheets.
    """
    require_program("DicomSRValidator")
    require_program("javac")  # java runs a source file only in a JDK
    command = [require_program("java"), *_JAVA_OPTIONS, _PIXELMED_SERVER_SOURCE]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, errors="replace", **pipes) as process:

        def run_pixelmed(path):
            print(path, file=process.stdin, flush=True)
            lines = []
            for line in map(str.strip, process.stdout):
                if line == _PIXELMED_END_MARKER:
                    break
                lines.append(line)
            expected_prefixes = ("Found ", "Picked up ", *_PIXELMED_REQUIRED_LINES)
            errors = [line for line in lines if line and not line.startswith(expected_prefixes)]
            return errors + [f"missing output: {line}" for line in _PIXELMED_REQUIRED_LINES if line not in lines]

        try:
            yield run_pixelmed
        finally:
            process.kill()


def _run_validator(program_name, path):
    """Return the lines of standard error, preceded by the exit status if it is not 0."""
    process = subprocess.run([require_program(program_name), path], capture_output=True, errors="replace", timeout=120)
    status_lines = [f"exit status {process.returncode}"] if process.returncode else []
    return status_lines + process.stderr.splitlines()
