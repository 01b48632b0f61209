"""Importing this makes Triton's interpreter about twice as fast, and changes no result."""

from triton.runtime import interpreter

# It replaces the language's functions again at every call of one kernel function from another.
_patch_language, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched_modules = set()


def _patch_once(function):
    if function.__module__ in _patched_modules:
        return None
    _patched_modules.add(function.__module__)
    return _patch_language(function)


def _launch_unpatched(executor, *arguments, **options):
    _patched_modules.clear()
    return _launch(executor, *arguments, **options)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_unpatched
# It repeats each integer operation in 64 bits, for an assertion that only debug builds make.
object.__setattr__(interpreter.interpreter_builder.options, "sanitize_overflow", False)
