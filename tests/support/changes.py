"""The ways in which users give a module's tensors the values of another's."""

import torch


def _in_inference_mode(mine, theirs):
    with torch.inference_mode():
        mine.data.copy_(theirs)


def _each(write):
    def change(module, other):
        for name, theirs in other.state_dict().items():
            owner, _, leaf = name.rpartition(".")
            write(getattr(module.get_submodule(owner), leaf), theirs.clone())

    return change


def _assigned(module, other):
    for name, theirs in other.state_dict(keep_vars=True).items():
        owner, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(owner), leaf, theirs)


def _through_a_state_dict(module, other):
    for name, mine in module.state_dict().items():
        mine.data.copy_(other.state_dict()[name])


def _there_and_back(module, other):
    _through_a_state_dict(module.double(), other)
    module.float()


CHANGES = {
    "in place": _each(lambda mine, theirs: mine.copy_(theirs)),
    "in place on data": _each(lambda mine, theirs: mine.data.copy_(theirs)),
    "in inference mode": _each(_in_inference_mode),
    "foreach": _each(lambda mine, theirs: torch._foreach_copy_([mine], [theirs])),
    "new data": _each(lambda mine, theirs: setattr(mine, "data", theirs)),
    "assigned": _assigned,
    "through a state dict": _through_a_state_dict,
    "loaded": lambda module, other: module.load_state_dict(other.state_dict()),
    "loaded by assignment": lambda module, other: module.load_state_dict(other.state_dict(), assign=True),
    "cast": _there_and_back,
}
