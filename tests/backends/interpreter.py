"""Sparing Triton's interpreter work that has no effect, and that takes most of its time."""


def speed_up():
    """The interpreter swaps in its own version of the language at a launch, and again at every call within the kernel.

    What it swaps depends only on the module of the function that is called, so once a module and launch is enough.
    """
    from triton.runtime import interpreter

    if hasattr(interpreter, "swapped"):
        return
    swap, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    interpreter.swapped = swapped = {}

    def swap_once(function):
        if function.__module__ not in swapped:
            swapped[function.__module__] = swap(function)
        return swapped[function.__module__]

    def launch_afresh(*arguments, **options):
        swapped.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = swap_once, launch_afresh
