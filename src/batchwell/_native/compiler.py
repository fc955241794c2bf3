"""Trims Numba's compiler for our kernels, to shorten a first run. Other users of Numba see no change.

Numba optimises each function and emits its machine code, and then does both again within every caller. Here only a
whole kernel goes through that.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable
from typing import Any, Literal

from llvmlite import binding
from numba import config, types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

# Kernels use no closures, `with`, array expressions, `literally` or `inline="always"`, which these passes look for.
_UNUSED_PASSES = {
    "inline_closure_likes",
    "make_function_op_code_to_jit_function",
    "with_lifting",
    "nopython_rewrites",
    "find_literally",
    "literal_unroll",
    "LiteralPropagation",
    "inline_inlinables",
}


class _KernelCode(JITCodeLibrary):  # type: ignore[misc]
    """The IR of one kernel, optimised as by Numba but for two savings."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not (function.is_declaration or function.name.startswith("_ZN7cpython")):
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        # The first round inlines, so that counts of references can be pruned before loops are vectorised.
        passes, builder = self._codegen._module_pass_manager(opt=0, loop_vectorize=False, cost="cheap")
        passes.run(self._final_module, builder)
        options = binding.create_pipeline_tuning_options(speed_level=int(config.OPT))
        # Unrolling every loop would add a third to LLVM's time. The few that gain by it are marked `unrolled`.
        options.loop_vectorization, options.loop_unrolling = True, False
        builder = binding.create_pass_builder(self._codegen._tm, options)
        passes = builder.getModulePassManager()
        passes.add_refprune_pass()
        passes.run(self._final_module, builder)


class _HelperCode(_KernelCode):
    """The IR of a helper, held until a kernel links it in. It never becomes machine code by itself."""

    def __init__(self, codegen: Any, name: str, attribute: str, unroll: bool) -> None:
        super().__init__(codegen, name)
        self._attribute, self._unroll = attribute, unroll

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if function.blocks and not function.linkage:
                function.attributes.add(self._attribute)
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        if self._unroll:
            JITCodeLibrary._optimize_final_module(self)

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def _announce() -> None:
    """Say why the program pauses, once."""
    if sys.stderr and not os.environ.get("BATCHWELL_QUIET"):
        with contextlib.suppress(OSError, ValueError):
            print("Batchwell is compiling its kernels. This takes some seconds, once.", file=sys.stderr, flush=True)


class Compiler(compiler.Compiler):  # type: ignore[misc]
    """Compiles a kernel or a helper. It runs only for code that is not in the cache, under Numba's lock."""

    def define_pipelines(self) -> list[Any]:
        if self.state.library is None:
            self.state.library = _KernelCode(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
            self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].name() not in _UNUSED_PASSES]
        return [pipeline]

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        _announce()
        # The compiler makes millions of objects, and the collector would walk the whole heap again and again.
        was_collecting = gc.isenabled()
        gc.disable()
        # Kernels cannot run as Python, and with NUMBA_DISABLE_JIT Numba would not compile its own parts of them.
        disable_jit, config.DISABLE_JIT = config.DISABLE_JIT, 0
        try:
            return super().compile_extra(function)
        finally:
            config.DISABLE_JIT = disable_jit
            if was_collecting:
                gc.enable()


def register_helper(
    function: Callable[..., Any], attribute: Literal["alwaysinline", "noinline"], *, unroll: bool = False
) -> None:
    """Let kernels call a function, with positional arguments. Unlike `njit`, it is not compiled for each constant."""

    @functools.cache
    def compiled(arguments: tuple[types.Type, ...]) -> Any:
        flags = compiler.Flags()
        flags.nrt = flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        # Numba's own `int`, `min` and so on inherit this. Left as calls, they keep reference counts in inner loops.
        flags.error_model, flags.forceinline = "numpy", attribute == "alwaysinline"
        typing, target = cpu_target.typing_context, cpu_target.target_context
        code = _HelperCode(target.codegen(), function.__qualname__, attribute, unroll)
        return compiler.compile_extra(typing, target, function, arguments, None, flags, {}, code, Compiler)

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(function)

        def generic(self, arguments: tuple[types.Type, ...], keywords: dict[str, types.Type]) -> Any:
            return None if keywords else compiled(arguments).signature

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = compiled(signature.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, signature, arguments)

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(emit)
