"""Gematria's messages, built at run time so that no generated code ties us to one protobuf release."""

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from runcast.blocks.block import Message

_Field = descriptor_pb2.FieldDescriptorProto
_OPERANDS = "repeated CanonicalizedOperandProto"
_SAMPLES = {"inverse_throughput_cycles": "repeated double"}

# Fields are numbered from 1, in this order. Neither format records which messages Gematria nests in others.
_MESSAGES = {
    "BasicBlockWithThroughputListProto": {"basic_blocks": "repeated BasicBlockWithThroughputProto"},
    "BasicBlockWithThroughputProto": {
        "basic_block": "BasicBlockProto",
        "inverse_throughputs": "repeated ThroughputWithSourceProto",
    },
    "ThroughputWithSourceProto": {
        "source": "string",
        **_SAMPLES,
        "prefix_inverse_throughputs": "repeated PrefixThroughputProto",
    },
    "PrefixThroughputProto": _SAMPLES,
    "BasicBlockProto": {
        "machine_instructions": "repeated MachineInstructionProto",
        "canonicalized_instructions": "repeated CanonicalizedInstructionProto",
        "fingerprint": "string",
    },
    "MachineInstructionProto": {"address": "uint64", "assembly": "string", "machine_code": "bytes"},
    "CanonicalizedInstructionProto": {
        "mnemonic": "string",
        "prefixes": "repeated string",
        "llvm_mnemonic": "string",
        "output_operands": _OPERANDS,
        "input_operands": _OPERANDS,
        "implicit_output_operands": _OPERANDS,
        "implicit_input_operands": _OPERANDS,
        "instruction_annotations": "repeated AnnotationProto",
    },
    "CanonicalizedOperandProto": {
        "register_name": "oneof string",
        "immediate_value": "oneof uint64",
        "fp_immediate_value": "oneof double",
        "address": "oneof AddressTuple",
        "memory": "oneof MemoryLocation",
    },
    "AddressTuple": {
        "base_register": "string",
        "index_register": "string",
        "displacement": "int64",
        "scaling": "int32",
        "segment": "string",
    },
    "MemoryLocation": {"alias_group_id": "int32"},
    "AnnotationProto": {"name": "string", "value": "double"},
    "BlockWithExecutionAnnotations": {"execution_annotations": "ExecutionAnnotations", "block_hex": "string"},
    "ExecutionAnnotations": {
        **dict.fromkeys(("code_start_address", "block_size", "block_contents"), "uint64"),
        "accessed_blocks": "repeated uint64",
        "initial_registers": "repeated RegisterAndValue",
        "loop_register": "oneof string",
    },
    "RegisterAndValue": {"register_name": "string", "register_value": "uint64"},
}


def _classes() -> dict[str, type[Message]]:
    file = descriptor_pb2.FileDescriptorProto(name="gematria.proto", package="gematria", syntax="proto3")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (field_name, declaration) in enumerate(fields.items(), 1):
            modifier, _, kind = declaration.rpartition(" ")
            label = _Field.LABEL_REPEATED if modifier == "repeated" else _Field.LABEL_OPTIONAL
            field = message.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".gematria.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if modifier == "oneof":
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="operand")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"gematria.{name}")) for name in _MESSAGES}


_CLASSES = _classes()
BlockRecord = _CLASSES["BasicBlockWithThroughputProto"]
BlockRecordList = _CLASSES["BasicBlockWithThroughputListProto"]
CanonicalInstruction = _CLASSES["CanonicalizedInstructionProto"]
Annotated = _CLASSES["BlockWithExecutionAnnotations"]
