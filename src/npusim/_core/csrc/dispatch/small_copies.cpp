#include <c10/util/strides.h>

#include <cstring>

#include "dispatch/kernels.h"
#include "dispatch/small_work.h"

namespace npusim {

namespace {

constexpr size_t kShortestRow = 32; // In bytes.

// A copy as rows of adjacent bytes.
class Rows {
 public:
  Rows(const at::Tensor& source, c10::IntArrayRef to_strides) : row_(source.itemsize()) {
    const int64_t item = row_;
    for (int64_t dim = source.dim() - 1; dim >= 0; --dim) {
      const Repeat repeat{
          source.sizes()[dim], to_strides[dim] * item, source.strides()[dim] * item};
      if (repeat.count == 1 || (repeat.to_stride == row_ && repeat.from_stride == row_)) {
        row_ *= repeat.count;
      } else {
        repeats_.push_back(repeat);
      }
    }
  }

  bool are_long() const { return repeats_.empty() || row_ >= kShortestRow; }

  void copy(void* to, const void* from) const {
    copy(static_cast<char*>(to), static_cast<const char*>(from), repeats_.size());
  }

 private:
  struct Repeat {
    int64_t count, to_stride, from_stride; // The strides are in bytes.
  };

  void copy(char* to, const char* from, size_t depth) const {
    const auto [count, to_stride, from_stride] = depth ? repeats_[depth - 1] : Repeat{1};
    for (int64_t index = 0; index < count; ++index, to += to_stride, from += from_stride) {
      if (depth > 1) {
        copy(to, from, depth - 1);
      } else {
        std::memcpy(to, from, row_);
      }
    }
  }

  int64_t row_;
  c10::SmallVector<Repeat, 4> repeats_;
};

// The CPU's kernel turns each byte of a bool into 0 or 1.
bool copies_as_bytes(const at::Tensor& source, caffe2::TypeMeta dtype) {
  return is_small_and_plain(source) && source.dtype() == dtype && dtype != at::kBool;
}

at::Tensor join_small(
    const Plan& plan, c10::ArrayRef<c10::IValue> arguments, Stream& stream, const Step& step) {
  c10::SmallVector<const at::Tensor*, 4> parts;
  for (const c10::IValue& part : arguments[0].toListRef()) {
    parts.push_back(&part.toTensor());
  }
  const int64_t rank = parts.empty() ? 0 : parts[0]->dim(), given = arguments[1].toInt();
  if (given < -rank || given >= rank) {
    return {};
  }
  const int64_t dim = given < 0 ? given + rank : given;
  c10::DimVector sizes(parts[0]->sizes());
  int64_t length = 0;
  for (const at::Tensor* part : parts) {
    if (!part->is_privateuseone() || !copies_as_bytes(*part, parts[0]->dtype()) ||
        part->dim() != rank) {
      return {};
    }
    length += sizes[dim] = part->sizes()[dim];
    if (part->sizes() != c10::IntArrayRef(sizes)) {
      return {};
    }
  }
  sizes[dim] = length;
  const auto strides = c10::contiguous_strides(sizes);
  c10::SmallVector<Rows, 4> rows;
  for (const at::Tensor* part : parts) {
    if (!rows.emplace_back(*part, strides).are_long()) {
      return {};
    }
  }
  at::Tensor result = begin_small(plan, parts, sizes, stream, step);
  auto* to = static_cast<char*>(result.mutable_data_ptr());
  for (size_t index = 0; index < parts.size(); ++index) {
    rows[index].copy(to, parts[index]->const_data_ptr());
    to += parts[index]->sizes()[dim] * strides[dim] * result.itemsize();
  }
  return result;
}

} // namespace

bool copy_small(const at::Tensor& destination, const at::Tensor& source) {
  if (!is_small_and_plain(destination) || !copies_as_bytes(source, destination.dtype()) ||
      destination.sizes() != source.sizes() || !destination.is_non_overlapping_and_dense() ||
      may_overlap(destination, source)) {
    return false;
  }
  const Rows rows(source, destination.strides());
  if (rows.are_long()) {
    rows.copy(destination.mutable_data_ptr(), source.const_data_ptr());
  }
  return rows.are_long();
}

void register_small_copies() {
  find_plan("aten::cat")->small_loop = join_small;
}

} // namespace npusim
