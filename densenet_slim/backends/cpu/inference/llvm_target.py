"""LLVM's description of this processor."""

from llvmlite import binding


def describe_target() -> list[str]:
    """Returns the triple, the processor's name and its features."""
    return [binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()]


def create_target_machine() -> binding.TargetMachine:
    """Returns LLVM's code generator for this processor."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    triple, cpu_name, features = describe_target()
    return binding.Target.from_triple(triple).create_target_machine(cpu_name, features, opt=3, jit=True)
