"""The Java classes by which Hadoop's properties and SequenceFile headers name a codec."""

# The name of aiomr's codec for each class. Where two classes share a codec, aiomr writes the later one.
CODEC_FOR_CLASS = {
    "org.apache.hadoop.io.compress.DeflateCodec": "deflate",
    "org.apache.hadoop.io.compress.DefaultCodec": "deflate",
    "org.apache.hadoop.io.compress.GzipCodec": "gzip",
    "org.apache.hadoop.io.compress.BZip2Codec": "bzip2",
    "org.apache.hadoop.io.compress.SnappyCodec": "hadoop-snappy",
    "org.apache.hadoop.io.compress.Lz4Codec": "hadoop-lz4",
    "org.apache.hadoop.io.compress.ZStandardCodec": "zstd",
    "com.hadoop.compression.lzo.LzoCodec": "hadoop-lzo",
    "com.hadoop.compression.lzo.LzopCodec": "lzo",
}
