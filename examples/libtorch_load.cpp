// Reads ckptconv's outputs with LibTorch. docs/clients.md has the command that builds it.
//
//   libtorch_load weights FILE        lists a file written with --state-dict
//   libtorch_load run FILE SIZE...    runs a TorchScript file on float32 ones of that shape

#include <torch/csrc/jit/serialization/import.h>
#include <torch/serialize.h>

#include <fstream>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

// One line: the name, the dtype, the shape and the first values, separated by tabs.
static void print(const std::string& name, const at::Tensor& tensor) {
  std::cout << name << '\t' << tensor.scalar_type() << '\t' << tensor.sizes() << '\t';
  const at::Tensor values = tensor.flatten().slice(0, 0, 16);
  for (int64_t i = 0; i < values.numel(); ++i) {
    std::cout << (i ? " " : "") << std::setprecision(17) << values[i].item<double>();
  }
  std::cout << '\n';
}

static void list_weights(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  const std::vector<char> bytes{std::istreambuf_iterator<char>(file), {}};
  const auto weights = torch::pickle_load(bytes).toGenericDict();
  for (const auto& entry : weights) print(entry.key().toStringRef(), entry.value().toTensor());
}

static void run(const std::string& path, const std::vector<int64_t>& shape) {
  torch::jit::Module module = torch::jit::load(path);
  print("output", module.forward({at::ones(shape)}).toTensor());
}

int main(int argc, char** argv) {
  const std::string command = argc > 2 ? argv[1] : "";
  try {
    if (command == "weights") {
      list_weights(argv[2]);
    } else if (command == "run") {
      std::vector<int64_t> shape;
      for (int i = 3; i < argc; ++i) shape.push_back(std::stoll(argv[i]));
      run(argv[2], shape);
    } else {
      std::cerr << "usage: libtorch_load weights FILE | libtorch_load run FILE SIZE...\n";
      return 2;
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
