// What layer, RMS, batch and group norm share. They differ only in the shapes of their views.
#ifndef TENON_PORTABLE_GENERAL_NORMALISE_H_
#define TENON_PORTABLE_GENERAL_NORMALISE_H_

#include "portable/general/map.h"

namespace tenon::portable {

// All have the rank of `in`, and broadcast to it. The statistics are over the dimensions in which
// `rstd` has size 1.
struct Normalisation {
  View in;
  View mean;  // Absent: 0.
  View rstd;
  View weight;  // Optional.
};

// Writes `mean` and `rstd`, and the biased `variance` if that is given. The variance is a second
// pass, since a mean of squares would cancel.
void Measure(Call& call, const Normalisation& norm, double epsilon, const View& variance = {});

void Normalise(Call& call, const Normalisation& norm, const View& out, const View& bias);
// Both, which a GPU can do in one launch.
void MeasureAndNormalise(Call& call, const Normalisation& norm, double epsilon, const View& out,
                         const View& bias);

// Each is optional.
struct NormGradients {
  View in, weight, bias;
};
// Without `measured`, the statistics did not come from the input, as in evaluation.
void NormaliseBackward(Call& call, const Normalisation& norm, const View& grad,
                       const NormGradients& grads, bool measured = true);

}  // namespace tenon::portable

#endif  // TENON_PORTABLE_GENERAL_NORMALISE_H_
