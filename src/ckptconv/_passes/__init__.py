"""Edits to a checkpoint's description, and findings about it. No pass reads a weight's data.

Each pass is a function of a Conversion, and decides for itself whether it applies. All the parts
of a model go through one pass before any goes through the next. WHOLE_PASSES come last.
"""

from __future__ import annotations

from collections.abc import Callable

from . import (
    archives,
    arrays,
    buffers,
    cast,
    config,
    copies,
    dequantize,
    devices,
    drop,
    fx_code,
    left_out,
    missing_parts,
    numpy_scalars,
    old_layers,
    optimizers,
    pieces,
    quantization_config,
    quantized,
    quantized_classes,
    remembered,
    rename,
    reshape,
    script,
    select,
    source_warnings,
    spare,
    state_dict,
    strip_prefix,
    target_rules,
    tied,
    values,
    wrappers,
)
from .conversion import Conversion, WholeConversion

PASSES: tuple[Callable[[Conversion], None], ...] = (
    # These need the whole source.
    source_warnings.survey_source,
    pieces.unwrap_whole_dtensors,
    arrays.take_arrays_as_weights,
    pieces.find_part_of_model,
    quantized.find_quantized,
    quantized_classes.find_quantized_classes,
    spare.choose_spared,
    spare.require_matches,
    strip_prefix.find_wrappers,
    # These cut content away, so that it cannot block what is kept.
    reshape.refuse_to_cut_code,
    drop.drop,
    drop.require_matches,
    dequantize.dequantize,
    select.select,
    state_dict.extract_state_dict,
    tied.keep_first_names,
    reshape.take_stock,
    strip_prefix.strip_prefix,
    # These edit what is left.
    dequantize.remove_metadata,
    cast.cast,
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
    arrays.cast_arrays,
    strip_prefix.note_prefixes,
    rename.rename,
    rename.require_matches,
    archives.mark_changed,
    # These look at the result.
    target_rules.apply_target_rules,
    source_warnings.report_remarks,
    source_warnings.report_dangers,
    script.check_bytecode,
    pieces.find_missing_data,
    pieces.find_shards_of_tensors,
)
WHOLE_PASSES: tuple[Callable[[WholeConversion], None], ...] = (
    left_out.list_left_out,
    quantization_config.remove_quantization,
    copies.leave_out_blocked_copies,
    missing_parts.find_missing_parts,
    config.update_configs,
    config.check_config_beside,
)
