// Written by benchmarks/tune/fit_costs.py.
constexpr CostTerms kCostWeights{
    7.14,      // kXBytes
    3.95,      // kYBytes
    0.07,      // kBusiestSmBytes
    0.416,     // kShortLineBytes
    0.546,     // kLateABytes
    0.544,     // kClusterBBytes
    0.0928,    // kLaunch
    2.82,      // kExposedLatency
    0.606,     // kIndexLookup
    0.222,     // kLargestCluster
    0.0444,    // kGatherSteps
    0.0902,    // kBlocksOnAnSm
    0.129,     // kBlockSpread
    0.232,     // kLaterWaves
    0.4,       // kLaterRounds
    0.00715,   // kChunksOnAnSm
    0.0129,    // kSumSteps
    0.158,     // kFewRowsWaves
    0.273,     // kUnalignedWaves
    0.0758,    // kScatteredChunks
    0.173,     // kStoreRounds
    0.127,     // kClusterSumRounds
    1.16,      // kSharedMemory
};
