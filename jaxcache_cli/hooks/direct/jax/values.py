"""JAX's own objects as plain parts. Many keep caches and hashes, so their attributes cannot be taken as they are."""

from __future__ import annotations

import enum
import functools
import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from ...capture.introspection import module_named, owner_of_module
from ...jax import names
from ...jax.names import DirectNames
from ..allowlist import RefusalError

Parts = tuple[Any, ...]


class ValueCodec(NamedTuple):
    """How to take apart and put together an immutable value, whose identity means nothing."""

    name: str
    take_apart: Callable[[Any], Parts]
    put_together: Callable[..., Any] | None = None


def jax_module() -> Any:
    return sys.modules["jax"]


def _is_jaxs(definition: Any) -> bool:
    return owner_of_module(definition.__module__) == "jax"


def _device_with(platform: str, number: int) -> Any:
    return next(device for device in jax_module().devices(platform) if device.id == number)


def _mesh_parts(mesh: Any) -> Parts:
    return tuple(mesh.devices.flat), mesh.devices.shape, mesh.axis_names, mesh.axis_types


def _mesh(devices: Parts, shape: Parts, axis_names: Parts, axis_types: Parts) -> Any:
    return jax_module().sharding.Mesh(sys.modules["numpy"].array(devices).reshape(shape), axis_names, axis_types)


def _xla_sharding(devices: Parts, proto: bytes, memory_kind: str | None) -> Any:
    sharding = names.XLA.get().OpSharding()
    sharding.ParseFromString(proto)
    return names.XLA.get().GSPMDSharding(devices, sharding, memory_kind=memory_kind)


def _key_type_parts(dtype: Any) -> Parts:
    kind = dtype._impl
    return (kind.name if DirectNames.KEY_KINDS.get().get(kind.name) is kind and _is_jaxs(kind.seed) else kind,)


def _tree_parts(tree: Any) -> Parts:
    """A tree's nodes, each before its children, so that a deep tree needs no recursion."""
    nodes, waiting = [], [tree]
    while waiting:
        children = (node := waiting.pop()).children()
        nodes += [*(node.node_data() or (None, None)), len(children)]
        waiting += reversed(children)
    return tuple(nodes)


def parts_of_tree(value: Any) -> Parts:
    """The classes and the static values in a tree's definition. Anything else has none."""
    return _tree_parts(value) if type(value) is jax_module().tree_util.PyTreeDef else ()


def keys_in_tree(parts: Parts) -> list[bool]:
    """For each part of a tree, whether it holds the keys of a dict."""
    return [any(before is kind for kind in (dict, OrderedDict, defaultdict)) for before in (None, *parts[:-1])]


def _tree(*nodes: Any) -> Any:
    made: list[Any] = []
    make, registry = jax_module().tree_util.PyTreeDef.from_node_data_and_children, DirectNames.TREES.get()
    for index in range(len(nodes) - 3, -1, -3):
        kind, auxiliary, count = nodes[index : index + 3]
        made.append(make(registry, None if kind is None else (kind, auxiliary), [made.pop() for _ in range(count)]))
    return made[0]


def _arguments_of(value: Any) -> Parts:
    args, kwargs = value.__getnewargs_ex__()
    return type(value), args, tuple(kwargs.items())


def _made_by(kind: type, args: Parts, kwargs: Parts) -> Any:
    if codec_for(kind) is not _BY_ARGUMENTS:
        raise RefusalError(f"{kind} is not one of JAX's values")
    return kind(*args, **dict(kwargs))


def _jit_options(info: Any) -> Parts:
    return tuple(value for name, value in info._asdict().items() if name not in ("fun_sourceinfo", "fun_signature"))


_BY_ARGUMENTS = ValueCodec("JAX value", _arguments_of, _made_by)


@functools.cache
def _codecs() -> dict[type, ValueCodec]:
    jax, xla = jax_module(), names.XLA.get()
    layouts = sys.modules["jax._src.layout"]
    return {
        jax.Device: ValueCodec("device", lambda device: (device.platform, device.id), _device_with),
        xla.Client: ValueCodec(
            "backend", lambda backend: (backend.platform,), lambda name: jax.devices(name)[0].client
        ),
        xla.DeviceList: ValueCodec("devices", tuple, lambda *devices: xla.DeviceList(devices)),
        jax.sharding.Mesh: ValueCodec("mesh", _mesh_parts, _mesh),
        xla.SingleDeviceSharding: ValueCodec(
            "on one device",
            lambda sharding: (*sharding.device_set, sharding.memory_kind),
            lambda device, kind: xla.SingleDeviceSharding(device, memory_kind=kind),
        ),
        jax.NamedSharding: ValueCodec(
            "on a mesh",
            lambda sharding: (sharding.mesh, sharding.spec, sharding.memory_kind, sharding._logical_device_ids),
            lambda mesh, spec, kind, ids: jax.NamedSharding(mesh, spec, memory_kind=kind, _logical_device_ids=ids),
        ),
        xla.GSPMDSharding: ValueCodec(
            "as XLA shards it",
            lambda each: (each._device_assignment, each._hlo_sharding.to_proto().SerializeToString(), each.memory_kind),
            _xla_sharding,
        ),
        layouts.Layout: ValueCodec(
            "layout",
            lambda layout: (layout.major_to_minor, layout.tiling, layout.sub_byte_element_size_in_bits),
            layouts.Layout,
        ),
        layouts.Format: ValueCodec("format", lambda each: (each.layout, each.sharding), layouts.Format),
        layouts.AutoLayoutSingleton: ValueCodec("any layout", lambda _: (), lambda: layouts.Layout.AUTO),
        DirectNames.KEY_TYPE.get(): ValueCodec(
            "key type", _key_type_parts, lambda name: DirectNames.KEY_TYPE.get()(DirectNames.KEY_KINDS.get()[name])
        ),
        jax.tree_util.PyTreeDef: ValueCodec("tree", _tree_parts, _tree),
        DirectNames.JIT_OPTIONS.get(): ValueCodec("options of jit", _jit_options),
        sys.modules["jax._src.pjit"].MetaTy: ValueCodec(
            "argument", lambda each: (each.aval, each.sharding, each.format, each.committed, each.is_np_array)
        ),
        jax.ShapeDtypeStruct: ValueCodec(
            "shape and type",
            lambda each: (each.shape, each.dtype, each.format, each.weak_type, each.manual_axis_type, each.is_ref),
        ),
        type(DirectNames.TREES.get()): ValueCodec("registry", lambda _: ()),
        type(jax.config): ValueCodec("settings", lambda _: ()),
        jax.tree_util.DictKey: ValueCodec("dict key", lambda each: (each.key,), jax.tree_util.DictKey),
        jax.tree_util.SequenceKey: ValueCodec("position", lambda each: (each.idx,), jax.tree_util.SequenceKey),
        jax.tree_util.GetAttrKey: ValueCodec("attribute", lambda each: (each.name,), jax.tree_util.GetAttrKey),
        jax.tree_util.FlattenedIndexKey: ValueCodec("leaf", lambda each: (each.key,), jax.tree_util.FlattenedIndexKey),
    }


def codec_for(kind: type) -> ValueCodec | None:
    if not _is_jaxs(kind):
        return None
    if kind.__name__ in ("State", "Flag", "UserConfig", "Config") and kind not in _codecs():
        return ValueCodec("setting", lambda setting: (setting.value,))
    return _codecs().get(kind) or (_BY_ARGUMENTS if hasattr(kind, "__getnewargs_ex__") else None)


def put_together(name: str, parts: Parts) -> Any:
    codecs = (_BY_ARGUMENTS, *_codecs().values())
    return next(codec.put_together for codec in codecs if codec.name == name and codec.put_together)(*parts)


def name_of_constant(value: Any) -> tuple[str, ...] | None:
    """The name of a member of one of JAX's enums, or of a marker such as "unspecified"."""
    kind = type(value)
    if not _is_jaxs(kind):
        return None
    if issubclass(kind, enum.Enum):
        return kind.__module__, kind.__name__, value.name
    namespace = module_named(kind.__module__) or {}
    return next(((kind.__module__, name) for name, each in namespace.items() if each is value), None)


def constant_named(module: str, name: str, member: str | None = None) -> Any:
    found = vars(sys.modules[module])[name]
    return found.__members__[member] if member else found


def is_array(kind: type) -> bool:
    return kind in (DirectNames.KEY_ARRAY.get(), names.XLA.get().ArrayImpl)


def on_host(array: Any) -> Any:
    """An array as NumPy has it. For random keys, their data."""
    array = array._base_array if type(array) is DirectNames.KEY_ARRAY.get() else array
    if is_array(type(array)):  # An array keeps its copy on the host for as long as it lives, so we ask a twin.
        array = array._rewrap_with_aval_and_sharding(array.aval, array.sharding)
    with jax_module().transfer_guard("allow"):
        return sys.modules["numpy"].asarray(array)


def placement_of(array: Any) -> Any:
    return DirectNames.ARGUMENT.get()(array)


def is_outside_any_trace(kind: type) -> bool:
    """Whether this is the class of the outermost trace. NNX's objects note the one that they were made in."""
    return kind is type(sys.modules["jax._src.core"].eval_trace)


def is_transient(kind: type) -> bool:
    """Whether such an object belongs to a trace, or changes as the program runs."""
    core = sys.modules["jax._src.core"]
    return issubclass(kind, (core.Tracer, core.Trace, core.Ref))


def is_earlier_trace(kind: type) -> bool:
    """Whether this is a jaxpr. It holds functions, such as rules for derivatives, that will not run again."""
    return kind is DirectNames.JAXPR.get()


def is_wrapper(kind: type) -> bool:
    """Whether this is one of JAX's native wrappers of a function."""
    return kind.__name__.endswith(("PjitFunction", "LRUCache")) and _is_jaxs(kind)


def is_jitted(function: object) -> bool:
    return type(function).__name__ == "PjitFunction" and _is_jaxs(type(function))


def wrapped_by(wrapper: Any) -> Parts:
    if not is_jitted(wrapper):
        return (wrapper.__wrapped__,)
    return tuple(item for item in vars(wrapper).items() if not item[0].startswith("__"))


SHARD_MAP = "jax._src.shard_map"


def as_shard_map_leaves_it(closure: dict[str, Any]) -> dict[str, Any]:
    """The closure of a function from `shard_map`, whose first trace fills in the names of its axes."""
    if closure.get("mesh") is None or type(given := closure.get("axis_names")) not in (set, frozenset):
        return closure
    return closure | {"axis_names": tuple(sorted(given or closure["mesh"].axis_names, key=str))}
