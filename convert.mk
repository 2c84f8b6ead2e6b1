# Rules that convert a folder of checkpoints. Copy this file, or `include` it.
#
#   make -j convert SRC=models OUT=converted [FORMAT=safetensors] [FLAGS='--dtype float16']
#   make -j models SRC=models OUT=converted
#
# `convert` takes each file by itself. `models` takes each model's folder as a whole.
# Make cannot handle spaces in file names. For those, use
# `ckptconv convert SRC --out-dir OUT --update -j 4`.

CKPTCONV ?= ckptconv
TARGET ?= mps
FORMAT ?=
FLAGS ?=
# Each is taken in any letter case, and with .gz or .zip added.
CKPT_SUFFIXES ?= .pt .pth .ckpt .bin .safetensors .pth.tar .pt.tar .jit .torchscript .ptl .pkl \
	.pickle .p .model

.PHONY: convert models ckpt-always

ifeq ($(and $(SRC),$(OUT)),)
convert models:
	@echo 'usage: make -j $@ SRC=folder OUT=folder [FORMAT=safetensors]' >&2; exit 2
else
ckpt_src := $(patsubst %/,%,$(SRC))
ckpt_out := $(patsubst %/,%,$(OUT))

ckpt_empty :=
ckpt_space := $(ckpt_empty) $(ckpt_empty)
ckpt_place = $(subst $(ckpt_space),?,$(abspath $(1)))
ckpt_ending := ($(subst $(ckpt_space),|,$(subst .,[.],$(strip $(CKPT_SUFFIXES)))))([.]gz|[.]zip)?$$
ckpt_other := (token|spiece|spm|sentencepiece|bpe|vocab)[^/]*[.]model$$|openvino_[^/]*[.]bin$$
ckpt_list := cd '$(ckpt_src)' && find . \( -type f -o -type l \) ! -path '*/.*'

# OUT may lie inside SRC, so its files are not sources.
ckpt_found := $(shell $(ckpt_list) | grep -iE '$(ckpt_ending)' | grep -viE '$(ckpt_other)' | tr ' ' '?' | sort)
ckpt_sources = $(foreach f,$(1:./%=%),$(if \
	$(filter $(call ckpt_place,$(ckpt_out))/%,$(call ckpt_place,$(ckpt_src)/$(f))),$(if \
	$(filter $(call ckpt_place,$(ckpt_out))/%,$(call ckpt_place,$(ckpt_src))/),$(f)),$(f)))
ckpt_names := $(call ckpt_sources,$(ckpt_found))
ckpt_suffixes := $(sort $(shell $(ckpt_list) | grep -ioE '$(ckpt_ending)'))

# The suffix of an output, given the suffix of its source.
ckpt_lower = $(shell echo '$(1)' | tr A-Z a-z)
ckpt_unpacked = $(if $(filter %.gz %.zip,$(call ckpt_lower,$(1))),$(basename $(1)),$(1))
ckpt_as_pt = $(if $(filter %.pt %.pth %.ckpt %.bin %.tar,$(call ckpt_lower,$(1))),$(1),.pt)
ckpt_suffix = $(if $(filter safetensors,$(FORMAT)),.safetensors,$(if $(filter pt,$(FORMAT)),$(call \
	ckpt_as_pt,$(call ckpt_unpacked,$(1))),$(call ckpt_unpacked,$(1))))
ckpt_outputs := $(foreach s,$(ckpt_suffixes),$(patsubst \
	%$(s),$(ckpt_out)/%$(call ckpt_suffix,$(s)),$(filter %$(s),$(ckpt_names))))

ifeq ($(ckpt_outputs),)
$(error There is no checkpoint in $(SRC))
endif
ifneq ($(findstring ?,$(ckpt_names)),)
$(error A name in $(SRC) has a space. Use: ckptconv convert $(SRC) --out-dir $(OUT) --update)
endif
ifneq ($(filter convert,$(or $(MAKECMDGOALS),convert)),)
ifneq ($(words $(ckpt_outputs)),$(words $(sort $(ckpt_outputs))))
$(error Two files in $(SRC) differ only by suffix, and would share an output. Rename one)
endif
endif

convert: $(ckpt_outputs)

# An output appears only when it is complete, so Make never takes a failed rule as done.
define ckpt_rule
$(ckpt_out)/%$(call ckpt_suffix,$(1)): $(ckpt_src)/%$(1) | $(CKPTCONV_SETUP)
	$$(CKPTCONV) convert '$$<' -o '$$@' --target $$(TARGET) --quiet $$(FORMAT:%=--format %) $$(FLAGS)
endef
$(foreach s,$(ckpt_suffixes),$(eval $(call ckpt_rule,$(s))))

# A model is a folder under SRC with one of these files, unless it is a part of another model.
ckpt_marked := $(sort $(dir $(call ckpt_sources,$(shell $(ckpt_list) | tr ' ' '?' | \
	grep -E '^[.]/.*/(config|model_index|modules|adapter_config)[.]json$$'))))
ckpt_models := $(foreach m,$(ckpt_marked),$(if \
	$(filter $(addsuffix %,$(filter-out $(m),$(ckpt_marked))),$(m)),,$(ckpt_out)/$(m:/=)))

models: $(ckpt_models)
	@test -n '$^' || { echo 'There is no model folder inside $(SRC)' >&2; exit 2; }

# A folder's time says nothing of the files in it, so --update decides.
$(ckpt_models): $(ckpt_out)/%: ckpt-always | $(CKPTCONV_SETUP)
	$(CKPTCONV) convert '$(ckpt_src)/$*' -o '$@' --target $(TARGET) --quiet --update \
		$(FORMAT:%=--format %) $(FLAGS)
endif
