# A goal that converts a folder of checkpoints and models. Copy this file, or `include` it.
#
#   make convert SRC=models OUT=converted [JOBS=4] [FORMAT=safetensors] [FLAGS='--dtype float16']
#
# ckptconv does the searching, and skips what is up to date. So no name that it finds passes through
# Make or a shell, and SRC and OUT reach it through the environment.

CKPTCONV ?= ckptconv
TARGET ?= mps
JOBS ?= 4
FORMAT ?=
FLAGS ?=

.PHONY: convert

convert: export CKPT_SRC = $(SRC)
convert: export CKPT_OUT = $(OUT)
convert: | $(CKPTCONV_SETUP)
	@test -n "$$CKPT_SRC" && test -n "$$CKPT_OUT" || \
		{ echo 'usage: make convert SRC=folder OUT=folder [FORMAT=safetensors]' >&2; exit 2; }
	$(CKPTCONV) convert --out-dir="$$CKPT_OUT" --update --jobs $(JOBS) --target $(TARGET) \
		$(FORMAT:%=--format %) $(FLAGS) -- "$$CKPT_SRC"
