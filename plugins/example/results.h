// Detections as a COCO results list.
#pragma once

#include <fstream>

#include "images.h"

// Records stream to disk, a line each. The file takes the place of `path` only once `finish` has written it whole.
class ResultsFile {
public:
    ResultsFile(const std::filesystem::path& path, bool masks);
    ~ResultsFile();

    void add(const ImageFile& file, const Picture& picture, const deploycc::Detections& found);
    void finish();

private:
    void check() const;

    std::filesystem::path path_, partial_;
    std::ofstream out_;
    bool masks_;
    const char* separator_ = "\n";
};
