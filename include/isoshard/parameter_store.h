// Where a unit's parameters live. A front end implements this for its kind of module.
//
// Threading: the engine calls these one at a time, from the thread that runs a forward or from autograd's.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace isoshard {

struct StoredParameter {
  std::vector<std::string> names;   // Within the unit. A tied parameter has several.
  std::vector<std::int64_t> shape;  // Of the whole parameter.

  // How the whole parameter lies in memory, if not row by row. Operators choose their kernels by it.
  std::vector<std::int64_t> strides;

  // This rank's rows (see `owned_rows`), all of a scalar or, in a replicated unit, the parameter itself.
  at::Tensor values;

  bool requires_grad = false;

  // Takes the place of the unit's precision for this parameter.
  std::optional<at::ScalarType> compute_dtype;

  // The forward writes to it, as `Embedding(max_norm=...)` does, so each rank needs a copy of its own.
  bool is_written = false;

  // The store builds the gathered parameter itself, out of frozen parameters that it lists as well: a quantized
  // tensor out of its data and scales, for instance. `values` then gives only the shard's shape, dtype and device.
  bool is_assembled = false;
  // The dimension along which `values` is cut.
  std::int64_t shard_dim = 0;
  // The gathered tensor is one rank's part of a larger one, as under tensor parallelism, and `shape` is that part's.
  // The leaf that `adopt` returns may be a tensor subclass around it. Every gradient goes through `unwrap_gradient`.
  bool is_wrapped = false;
  // `values` is computed anew for each forward, so a write to the gathered copy has nowhere to go.
  bool is_derived = false;

  // The dtype of `.grad`, and of the gradient that the gathered copy accepts, if the user has chosen one.
  std::optional<at::ScalarType> grad_dtype;
  // The user has said that any dtype will do.
  bool takes_any_grad_dtype = false;
};

class ParameterStore {
 public:
  virtual ~ParameterStore() = default;

  // Looks at the module afresh, since users replace, cast and freeze parameters after wrapping.
  // The other methods go by the positions in the latest answer.
  virtual const std::vector<StoredParameter>& parameters() = 0;

  // Whether each of those requires a gradient now. A backward asks this, and looks at nothing else afresh.
  // With no answer, nothing has changed.
  virtual std::vector<bool> trainable() { return {}; }

  // The tensor that users know as the parameter, if it is not `values`. Its hooks see this rank's whole gradient, and a
  // backward may name it as an input.
  virtual at::Tensor parameter(std::size_t /*parameter*/) { return {}; }

  // Receives the tensors that will hold the gathered parameters, and returns the leaves that the forward will use.
  // Each leaf must share its tensor's storage. An undefined tensor means that the parameter is used as it is stored.
  virtual std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& gathered) = 0;

  // Makes the module compute with the gathered parameters, or show the stored ones again. A signal's handler may throw
  // at any point of either, and `show_stored` must then still put everything back.
  virtual void show_gathered() = 0;
  virtual void show_stored() = 0;
  // As `show_stored`, when the gathered parameters are losing their memory.
  virtual void release_copies() { show_stored(); }
  // Until the next of those calls, makes each gathered parameter show the stored one's `.grad`. False if none has any.
  virtual bool show_gradients() { return false; }

  // Whether a forward that runs outside the unit would still find the gathered copies, and should be told why not.
  virtual bool exposes_released_copies() const { return false; }

  // The leaf that `show_gathered` has built for an assembled parameter. `adopt` learnt its compute dtype.
  virtual at::Tensor assembled(std::size_t /*parameter*/) { return {}; }

  // A gradient that is a tensor subclass, or a wrapped parameter's, as a plain tensor of the parameter's `shape`.
  virtual at::Tensor unwrap_gradient(std::size_t /*parameter*/, const at::Tensor& gradient) { return gradient; }

  // Each parameter's gradient, shaped like its `values`, or undefined if it has none.
  virtual std::vector<at::Tensor> gradients() = 0;

  // Changes when `.grad` is written to in a way that moves no version counter of those tensors.
  virtual std::int64_t count_gradient_writes() { return 0; }

  // Sets the gradients that are defined. One may be what `gradients` returned, changed in place.
  virtual void set_gradients(const std::vector<at::Tensor>& gradients) = 0;
  virtual void clear_gradient(std::size_t /*parameter*/) {}

  // Clearing a gradient that is not there leaves no trace. So while a sharded unit keeps gradients unseen, either the
  // front end calls `Unit::note_cleared_gradients`, or it asks here for zeros in `.grad`, which the engine watches.
  virtual bool needs_placeholder_gradients() const { return false; }

  // The gradients that were just set are final for this backward. This is the place to run users' hooks.
  virtual void announce_gradients() {}
};

}  // namespace isoshard
