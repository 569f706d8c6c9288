// libjpeg and libpng are set up as Pillow sets them up, so that the pixels are those that `deploycc predict` sees.
#include <cstdio>  // jpeglib.h needs it first.

#include <jerror.h>
#include <jpeglib.h>
#include <libexif/exif-data.h>
#include <png.h>

#include <algorithm>

#include "images.h"

namespace {

using Bytes = std::vector<std::uint8_t>;

// Both libraries need their error handlers not to return, and clean up when their structure is destroyed.
[[noreturn]] void unreadable(const std::string& cause) {
    throw deploycc::Error("It cannot be read as an image: " + cause + ". Replace or remove it.");
}

template <class T, class Release>
auto owned(T* pointer, Release release) {
    return std::unique_ptr<T, Release>(pointer, release);
}

const Bytes kExifHeader = {'E', 'x', 'i', 'f', 0, 0};

// `exif` starts with kExifHeader, or is empty.
Picture upright(Picture stored, const Bytes& exif) {
    const auto data = owned(exif_data_new_from_data(exif.data(), static_cast<unsigned>(exif.size())), exif_data_unref);
    const ExifEntry* entry = data ? exif_content_get_entry(data->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
    if (!entry || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return stored;
    const int orientation = exif_get_short(entry->data, exif_data_get_byte_order(data.get()));
    if (orientation < 2 || orientation > 8) return stored;

    // The stored image's columns and rows may each be reversed, and from 5 on the two change places.
    const bool swap = orientation >= 5;
    const bool reverse_columns = orientation == 2 || orientation == 3 || orientation == 7 || orientation == 8;
    const bool reverse_rows = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
    Picture turned{swap ? stored.height : stored.width, swap ? stored.width : stored.height, Bytes(stored.rgb.size())};
    std::uint8_t* out = turned.rgb.data();
    for (int y = 0; y < turned.height; ++y) {
        for (int x = 0; x < turned.width; ++x) {
            std::ptrdiff_t column = swap ? y : x, row = swap ? x : y;
            if (reverse_columns) column = stored.width - 1 - column;
            if (reverse_rows) row = stored.height - 1 - row;
            out = std::copy_n(stored.rgb.data() + 3 * (row * stored.width + column), 3, out);
        }
    }
    return turned;
}

Picture blank(unsigned width, unsigned height, const deploycc::Model& model) {
    if (std::int64_t{width} * height > model.max_pixels()) {
        throw deploycc::Error("It has more pixels than the bundle's limit of " + std::to_string(model.max_pixels()) +
                              ". Scale it down.");
    }
    return {static_cast<int>(width), static_cast<int>(height), Bytes(std::size_t{3} * width * height)};
}

Picture read_jpeg(std::FILE* file, const deploycc::Model& model) {
    jpeg_error_mgr errors{};
    jpeg_decompress_struct jpeg{};
    jpeg.err = jpeg_std_error(&errors);
    errors.error_exit = [](j_common_ptr common) {
        char message[JMSG_LENGTH_MAX];
        common->err->format_message(common, message);
        unreadable(message);
    };
    errors.emit_message = [](j_common_ptr common, int) {  // libjpeg would fill in a file that is cut off.
        if (common->err->msg_code == JWRN_JPEG_EOF) common->err->error_exit(common);
    };
    jpeg_create_decompress(&jpeg);
    const auto cleanup = owned(&jpeg, jpeg_destroy_decompress);
    jpeg_stdio_src(&jpeg, file);
    jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(&jpeg, TRUE);
    Bytes exif;
    for (auto* marker = jpeg.marker_list; marker && exif.empty(); marker = marker->next) {
        const bool long_enough = marker->data_length > kExifHeader.size();
        if (long_enough && std::equal(kExifHeader.begin(), kExifHeader.end(), marker->data)) {
            exif.assign(marker->data, marker->data + marker->data_length);
        }
    }

    Picture picture = blank(jpeg.image_width, jpeg.image_height, model);
    const bool inks = jpeg.out_color_space == JCS_CMYK;
    if (!inks) jpeg.out_color_space = JCS_RGB;
    jpeg_start_decompress(&jpeg);
    Bytes cmyk(inks ? std::size_t{4} * jpeg.output_width : 0);
    while (jpeg.output_scanline < jpeg.output_height) {
        std::uint8_t* rgb = picture.rgb.data() + std::size_t{3} * jpeg.output_width * jpeg.output_scanline;
        JSAMPROW row = inks ? cmyk.data() : rgb;
        jpeg_read_scanlines(&jpeg, &row, 1);
        for (std::size_t at = 0; at < cmyk.size(); ++at) {  // Inks are stored inverted: 255 is none.
            if (at % 4 != 3) *rgb++ = static_cast<std::uint8_t>((cmyk[at] * cmyk[at | 3] + 127) / 255);
        }
    }
    return upright(std::move(picture), exif);
}

Picture read_png(std::FILE* file, const deploycc::Model& model) {
    const auto on_error = [](png_structp, const char* message) { unreadable(message); };
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, on_error, [](png_structp, const char*) {});
    png_infop info = png_create_info_struct(png);
    const auto cleanup =
        owned(&png, [&info](png_structpp pointer) { png_destroy_read_struct(pointer, &info, nullptr); });
    if (!info) throw std::bad_alloc();
    png_init_io(png, file);
    png_read_info(png, info);
    Picture picture = blank(png_get_image_width(png, info), png_get_image_height(png, info), model);
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_strip_alpha(png);
    png_set_gray_to_rgb(png);
    std::vector<png_bytep> rows;
    for (std::ptrdiff_t y = 0; y < picture.height; ++y) rows.push_back(picture.rgb.data() + 3 * y * picture.width);
    png_read_image(png, rows.data());
    png_read_end(png, info);

    png_uint_32 size = 0;
    png_bytep chunk = nullptr;
    if (!png_get_eXIf_1(png, info, &size, &chunk)) return picture;
    Bytes exif(kExifHeader.size() + size);
    std::copy_n(chunk, size, std::copy(kExifHeader.begin(), kExifHeader.end(), exif.begin()));
    return upright(std::move(picture), exif);
}

}  // namespace

Picture read_picture(const std::filesystem::path& path, const deploycc::Model& model) {
    const auto file = owned(std::fopen(path.c_str(), "rb"), [](std::FILE* open) { std::fclose(open); });
    if (!file) unreadable(std::generic_category().message(errno));
    const int first = std::ungetc(std::fgetc(file.get()), file.get());
    if (first != 0xFF && first != 0x89) unreadable("it is neither JPEG nor PNG");
    Picture picture = first == 0xFF ? read_jpeg(file.get(), model) : read_png(file.get(), model);
    model.check_size(picture.width, picture.height);
    return picture;
}
