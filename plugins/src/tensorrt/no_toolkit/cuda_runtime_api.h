// TensorRT's headers include the CUDA toolkit's header of this name for two handle types, and deploycc calls
// nothing in it. This takes its place, so that building needs no toolkit.
#pragma once

using cudaStream_t = struct CUstream_st*;
using cudaEvent_t = struct CUevent_st*;
