// The build parses these once for each instruction set, which halves the time of a small file.
#include <torch/headeronly/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cmath>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <sstream>
#include <tuple>
#include <variant>
#include <vector>

#ifdef __AVX2__
#include <immintrin.h>
#endif
