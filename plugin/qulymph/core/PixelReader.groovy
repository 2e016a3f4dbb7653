package qulymph.core

import com.google.common.cache.CacheBuilder
import com.google.common.cache.Weigher
import groovy.transform.CompileStatic
import java.awt.image.BufferedImage
import qupath.lib.images.servers.ImageServer
import qupath.lib.images.servers.ImageServerBuilder.ServerBuilder
import qupath.lib.images.servers.ImageServerProvider
import qupath.lib.images.servers.PixelCalibration
import qupath.lib.io.GsonTools
import qupath.lib.regions.RegionRequest

/** Reads pixels through QuPath's own image server, for the backend. */
@CompileStatic
class PixelReader implements Closeable {
    private static final int WHITE = -1
    private static final long TILE_CACHE_BYTES = 256L << 20
    /** Without a cache, a server decodes a tile again for every read that overlaps it. */
    private static final Map<RegionRequest, BufferedImage> TILE_CACHE = CacheBuilder.newBuilder()
            .concurrencyLevel(1)
            .maximumWeight(TILE_CACHE_BYTES)
            .weigher({ Object request, Object tile -> countBytes((BufferedImage) tile) } as Weigher)
            .build().asMap() as Map<RegionRequest, BufferedImage>

    private final ImageServer<BufferedImage> server

    /** Opens the server that `builderJson`, a project entry's `serverBuilder`, describes. */
    PixelReader(String builderJson) {
        ImageServerProvider.setCache(TILE_CACHE, BufferedImage)
        // Loading this class registers the builders' type adapters with Gson.
        Class.forName('qupath.lib.images.servers.ImageServers')
        server = (ImageServer<BufferedImage>) GsonTools.getInstance().fromJson(builderJson, ServerBuilder).build()
    }

    /** Returns whether the image is 8-bit RGB with a single time point. */
    boolean isRgb() { server.isRGB() && server.nTimepoints() == 1 }

    /** Returns the number of focal planes. */
    int getPlaneCount() { server.nZSlices() }

    /** Returns a pixel's [width, height] in µm; NaN for an uncalibrated image. */
    double[] getPixelSize() {
        PixelCalibration calibration = server.getPixelCalibration()
        [calibration.getPixelWidthMicrons(), calibration.getPixelHeightMicrons()] as double[]
    }

    /** Returns the [width, height] of each pyramid level, in pixels. */
    List<int[]> getLevelSizes() { server.getMetadata().getLevels().collect { [it.width, it.height] as int[] } }

    /** Returns `width` * `height` packed RGB values in row-major order. Coordinates are pixels of `level`. */
    int[] readRegion(int level, int x, int y, int width, int height, int zIndex) {
        double downsample = server.getDownsampleForResolution(level)
        int baseX = (int) Math.round(x * downsample)
        int baseY = (int) Math.round(y * downsample)
        int baseWidth = (int) Math.min(Math.round(width * downsample), server.getWidth() - baseX)
        int baseHeight = (int) Math.min(Math.round(height * downsample), server.getHeight() - baseY)
        BufferedImage image = server.readRegion(RegionRequest.createInstance(
                server.getPath(), downsample, baseX, baseY, baseWidth, baseHeight, zIndex, 0))
        // Rounding may drop the last row or column, and an unscanned area gives null. Both are background.
        int[] pixels = new int[width * height]
        Arrays.fill(pixels, WHITE)
        image?.getRGB(0, 0, Math.min(width, image.getWidth()), Math.min(height, image.getHeight()), pixels, 0, width)
        pixels
    }

    @Override
    void close() {
        server.close()
        TILE_CACHE.clear() // Its keys are paths, and the file may be replaced.
    }

    private static int countBytes(BufferedImage tile) { 4 * tile.width * tile.height }
}
