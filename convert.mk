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
CKPT_SUFFIXES ?= .pt .pth .ckpt .bin .safetensors .pth.tar

.PHONY: convert

ifeq ($(and $(SRC),$(OUT)),)
convert:
	@echo 'usage: make -j convert SRC=folder OUT=folder [FORMAT=safetensors]' >&2; exit 2
else
ckpt_src := $(patsubst %/,%,$(SRC))
ckpt_out := $(patsubst %/,%,$(OUT))

# OUT may lie inside SRC, so its files are not sources.
ckpt_found := $(shell cd '$(ckpt_src)' && find . \( -type f -o -type l \) ! -path '*/.*' \
	\( $(foreach s,$(CKPT_SUFFIXES),-name '*$(s)' -o) -name '' \) | tr ' ' '?' | sort)
ckpt_names := $(foreach f,$(ckpt_found:./%=%),$(if \
	$(filter $(abspath $(ckpt_out))/%,$(abspath $(ckpt_src)/$(f))),$(if \
	$(filter $(abspath $(ckpt_out))/%,$(abspath $(ckpt_src))/),$(f)),$(f)))

# The suffix of an output, given the suffix of its source.
ckpt_suffix = $(if $(filter safetensors,$(FORMAT)),.safetensors,$(if \
	$(filter pt.safetensors,$(FORMAT)$(1)),.pt,$(1)))
ckpt_outputs := $(foreach s,$(CKPT_SUFFIXES),$(patsubst \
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
	$$(CKPTCONV) convert '$$<' -o '$$@' --target $$(TARGET) --quiet $$(FLAGS)
endef
$(foreach s,$(CKPT_SUFFIXES),$(eval $(call ckpt_rule,$(s))))
endif
