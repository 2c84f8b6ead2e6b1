# Rules that convert a folder of checkpoints. Copy this file, or `include` it.
#
#   make -j convert SRC=models OUT=converted [FORMAT=safetensors] [FLAGS='--dtype float16']
#
# Make cannot handle spaces in file names. For those, and for sharded models, use
# `ckptconv convert SRC --out-dir OUT --update -j 4`.

CKPTCONV ?= ckptconv
TARGET ?= mps
FORMAT ?=
FLAGS ?=
# Each is taken in any letter case, and with .gz or .zip added.
CKPT_SUFFIXES ?= .pt .pth .ckpt .bin .safetensors .pth.tar .pt.tar .jit .torchscript .ptl .pkl \
	.pickle .p .model

.PHONY: convert

ifeq ($(and $(SRC),$(OUT)),)
convert:
	@echo 'usage: make -j convert SRC=folder OUT=folder [FORMAT=safetensors]' >&2; exit 2
else
ckpt_src := $(patsubst %/,%,$(SRC))
ckpt_out := $(patsubst %/,%,$(OUT))

ckpt_empty :=
ckpt_space := $(ckpt_empty) $(ckpt_empty)
ckpt_place = $(subst $(ckpt_space),?,$(abspath $(1)))
ckpt_ending := ($(subst $(ckpt_space),|,$(subst .,[.],$(strip $(CKPT_SUFFIXES)))))([.]gz|[.]zip)?$$
ckpt_list := cd '$(ckpt_src)' && find . \( -type f -o -type l \) ! -path '*/.*'

# OUT may lie inside SRC, so its files are not sources.
ckpt_found := $(shell $(ckpt_list) | grep -iE '$(ckpt_ending)' | tr ' ' '?' | sort)
ckpt_names := $(foreach f,$(ckpt_found:./%=%),$(if \
	$(filter $(call ckpt_place,$(ckpt_out))/%,$(call ckpt_place,$(ckpt_src)/$(f))),$(if \
	$(filter $(call ckpt_place,$(ckpt_out))/%,$(call ckpt_place,$(ckpt_src))/),$(f)),$(f)))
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
ifneq ($(words $(ckpt_outputs)),$(words $(sort $(ckpt_outputs))))
$(error Two files in $(SRC) differ only by suffix, and would share an output. Rename one)
endif

convert: $(ckpt_outputs)

# An output appears only when it is complete, so Make never takes a failed rule as done.
define ckpt_rule
$(ckpt_out)/%$(call ckpt_suffix,$(1)): $(ckpt_src)/%$(1) | $(CKPTCONV_SETUP)
	$$(CKPTCONV) convert '$$<' -o '$$@' --target $$(TARGET) --quiet $$(FORMAT:%=--format %) $$(FLAGS)
endef
$(foreach s,$(ckpt_suffixes),$(eval $(call ckpt_rule,$(s))))
endif
