import json

import pytest

from runcast.trace.trace_writing import trace_document


@pytest.fixture(scope="session")
def written_out():
    """All that a trace says, whichever of its equal calls are one object."""

    def segment(stored, calls):
        ops = dict(stored["ops"])
        for name in ops.keys() & {"call", "first_call"}:
            ops[name] = [None if at is None else calls[at] for at in ops[name]]
        return {**{f"ops' {name}": column for name, column in ops.items()}, **stored["storages"], "": stored["steps"]}

    def parts(trace):
        document = json.loads(json.dumps(trace_document(trace)))
        calls = [json.dumps(call) for call in document.pop("calls")]
        del document["argument_order"], document["versions"]
        for name in ("segments", "probe"):
            for number, stored in enumerate(document.pop(name) or ()):
                document |= {f"{name} {number}: {key}": part for key, part in segment(stored, calls).items()}
        return document

    return parts


@pytest.fixture(scope="session")
def differences(written_out):
    """The names of the parts in which two traces differ. pytest would take minutes to show the parts themselves."""

    def between(first, second):
        first, second = written_out(first), written_out(second)
        return [name for name in first | second if first.get(name) != second.get(name)]

    return between
