"""Edits to a checkpoint's description, and findings about it. No pass reads a weight's data.

Each pass is a function of a Conversion, and decides for itself whether it applies. All the parts
of a model go through one pass before any goes through the next. WHOLE_PASSES come last.
"""

from collections.abc import Callable

from .code import fx_code, script
from .conversion import Conversion, WholeConversion
from .dtypes import cast, module_arrays, spare
from .model import archives, config, copies, left_out, missing_parts
from .portable import (
    buffers,
    devices,
    dtensors,
    numpy_scalars,
    old_layers,
    optimizers,
    remembered,
    values,
    wrappers,
)
from .quantized import classes, dequantize, layers, quantization_config
from .reshape import arrays, drop, rename, select, state_dict, stock, strip_prefix, tied
from .verdict import pieces, source_warnings, target_rules

Stage = tuple[Callable[[Conversion], None], ...]

# Sees the whole source, so that no flag can hide a fault by cutting away its sign.
SURVEY: Stage = (
    source_warnings.survey_source,
    dtensors.unwrap_whole_dtensors,
    arrays.take_arrays_as_weights,
    pieces.find_part_of_model,
    layers.find_quantized,
    classes.find_quantized_classes,
    spare.choose_spared,
    spare.require_matches,
    strip_prefix.find_wrappers,
)
# Takes content away, so that it cannot block what is kept.
CUT: Stage = (
    stock.refuse_to_cut_code,
    drop.drop,
    drop.require_matches,
    dequantize.dequantize,
    select.select,
    state_dict.extract_state_dict,
    tied.keep_first_names,
    stock.take_stock,
    strip_prefix.strip_prefix,
)
# Changes what is left. The inventory holds only what will be written.
EDIT: Stage = (
    dequantize.remove_metadata,
    cast.choose_targets,
    layers.protect_quantized,
    classes.protect_quantized_classes,
    cast.agree_on_overlaps,
    spare.note_spared,
    cast.keep_quantizers,
    cast.record_casts,
    devices.move_tensors,
    values.check_generators,
    values.rewrite_names,
    remembered.move_gpus,
    wrappers.stop_scattering,
    old_layers.update_layers,
    optimizers.stop_capturing,
    numpy_scalars.make_numbers_plain,
    buffers.unregistered_tensors,
    script.rewrite_scripts,
    fx_code.rewrite_graph_modules,
    remembered.move_cpus,
    module_arrays.cast_arrays,
    strip_prefix.note_prefixes,
    rename.rename,
    rename.require_matches,
    archives.mark_changed,
)
# Looks at the result, and changes no tensor.
JUDGE: Stage = (
    target_rules.apply_target_rules,
    source_warnings.report_remarks,
    source_warnings.report_dangers,
    script.check_bytecode,
    pieces.find_missing_data,
    pieces.find_shards_of_tensors,
)
STAGES = (SURVEY, CUT, EDIT, JUDGE)

WHOLE_PASSES: tuple[Callable[[WholeConversion], None], ...] = (
    left_out.list_left_out,
    quantization_config.remove_quantization,
    copies.leave_out_blocked_copies,
    missing_parts.find_missing_parts,
    config.update_configs,
    config.check_config_beside,
)
