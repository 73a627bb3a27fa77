//! The shop's products.

pub struct Product {
    pub sku: &'static str,
    pub name: &'static str,
    pub price_cents: i64,
    pub description: &'static str,
    /// The image's hue, and its SVG path in a 48 by 48 view box.
    pub hue: u16,
    pub svg_path: &'static str,
}

pub fn find_product(sku: &str) -> Option<&'static Product> {
    PRODUCTS.iter().find(|product| product.sku == sku)
}

pub static PRODUCTS: [Product; 6] = [
    Product {
        sku: "teapot",
        name: "Stoneware teapot",
        price_cents: 4180,
        description: "Short and stout. Holds four cups and refuses to brew coffee.",
        hue: 18,
        svg_path: "M15 18h18c4 5 5 14-1 19H16c-6-5-5-14-1-19zM19 18c0-5 10-5 10 0M24 14v-2M12 29c-5-1-4-7-8-9h5l4 3M35 22c9-3 10 10 1 10",
    },
    Product {
        sku: "mug",
        name: "Morning mug",
        price_cents: 1400,
        description: "Thick walls keep the first cup warm until the second.",
        hue: 200,
        svg_path: "M11 19h21v15a4 4 0 0 1-4 4H15a4 4 0 0 1-4-4zM32 23c9-2 9 11 0 9M17 14c-2-2 2-3 0-5M25 14c-2-2 2-3 0-5",
    },
    Product {
        sku: "sencha",
        name: "Spring sencha",
        price_cents: 1150,
        description: "Grassy and sweet, from the first picking. 100 g.",
        hue: 120,
        svg_path: "M13 34C9 19 22 10 38 10c0 17-9 28-25 24zM9 39l21-21M19 29v-8M23 25h8",
    },
    Product {
        sku: "cookies",
        name: "Session cookies",
        price_cents: 650,
        description: "Opaque, a little salty, and best before 24 hours.",
        hue: 38,
        svg_path: "M24 9a15 15 0 1 0 15 14c-4 1-7-2-6-6-5 0-8-3-9-8zM18 19h.5M16 28h.5M24 25h.5M23 33h.5M31 30h.5",
    },
    Product {
        sku: "honey",
        name: "Heather honey",
        price_cents: 890,
        description: "The only sticky thing that this shop depends on.",
        hue: 48,
        svg_path: "M16 10h16v5H16zM17 15c-4 3-5 5-5 9v10a4 4 0 0 0 4 4h16a4 4 0 0 0 4-4V24c0-4-1-6-5-9M24 22l4 2.5v5l-4 2.5-4-2.5v-5z",
    },
    Product {
        sku: "timer",
        name: "Three-minute timer",
        price_cents: 900,
        description: "Turn it over and the deadline slides.",
        hue: 280,
        svg_path: "M14 9h20M14 39h20M17 9c0 9 2 11 7 15-5 4-7 6-7 15M31 9c0 9-2 11-7 15 5 4 7 6 7 15M21 35h6",
    },
];
