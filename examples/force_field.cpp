// Prints the energy and forces of the atoms whose coordinates are on standard input, from the
// package that force_field.py writes. It links to libtorch alone; see docs/deployment.md.

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <cmath>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <vector>

constexpr float kCutoff = 3;

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: force_field PACKAGE < COORDINATES\n";
    return 2;
  }
  std::vector<float> xyz(std::istream_iterator<float>(std::cin), {});
  const int64_t atoms = xyz.size() / 3;

  std::vector<int64_t> sources, targets;
  for (int64_t i = 0; i < atoms; ++i) {
    for (int64_t j = 0; j < atoms; ++j) {
      const float *a = &xyz[3 * i], *b = &xyz[3 * j];
      if (i != j && std::hypot(a[0] - b[0], a[1] - b[1], a[2] - b[2]) < kCutoff) {
        sources.push_back(i);
        targets.push_back(j);
      }
    }
  }
  const int64_t pairs = sources.size();

  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  const std::vector<at::Tensor> results = model.run({
      at::from_blob(xyz.data(), {atoms, 3}, at::kFloat),
      at::from_blob(sources.data(), {pairs}, at::kLong),
      at::from_blob(targets.data(), {pairs}, at::kLong),
  });

  std::printf("energy %.6f\n", results[0].item<float>());
  const auto forces = results[1].accessor<float, 2>();
  for (int64_t i = 0; i < atoms; ++i) {
    std::printf("force %.6f %.6f %.6f\n", forces[i][0], forces[i][1], forces[i][2]);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
